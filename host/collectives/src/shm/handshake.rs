//! How ranks wait for each other without missing a wake-up. It is written against traits, so that loom can check it.

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};

/// A counter that one rank raises and all read.
pub trait Counter {
    fn load(&self, order: Ordering) -> u64;
    fn store(&self, value: u64, order: Ordering);
}

/// A futex with a count of the threads that sleep on it.
pub trait Futex {
    fn fence(order: Ordering);
    fn sleepers(&self, order: Ordering) -> u32;
    fn add_sleepers(&self, change: i32, order: Ordering);
    fn ticket(&self, order: Ordering) -> u32;
    /// Changes the ticket, with release ordering, and wakes every sleeper.
    fn wake(&self);
    /// Sleeps if the ticket is still `ticket`. It may return early.
    fn sleep(&self, ticket: u32, briefly: bool);

    /// Wakes whoever sleeps on a condition that the caller has just made true. Costs no system call if nobody does.
    fn notify(&self) {
        // Pairs with the fence below: either this sees the sleeper, or the sleeper sees the condition.
        Self::fence(SeqCst);
        if self.sleepers(Relaxed) > 0 {
            self.wake();
        }
    }

    /// Sleeps until the next notification, or for one slice at most if `briefly`, unless `ready` holds.
    fn sleep_unless(&self, briefly: bool, ready: impl FnOnce() -> bool) {
        self.add_sleepers(1, Relaxed);
        let ticket = self.ticket(Acquire);
        Self::fence(SeqCst);
        if !ready() {
            self.sleep(ticket, briefly);
        }
        self.add_sleepers(-1, Relaxed);
    }
}

/// Whether a rank has reached `round`, and with that, whether what it wrote before is visible.
pub fn has_arrived(counter: &impl Counter, round: u64) -> bool {
    counter.load(Acquire) >= round
}

/// Announces this rank's arrival at `round`. The last rank to arrive wakes the others.
pub fn arrive<F: Futex>(own: &impl Counter, round: u64, signal: &F, all_arrived: impl FnOnce() -> bool) {
    own.store(round, Release);
    // Of several ranks that arrive at once, at least one sees all the others.
    F::fence(SeqCst);
    if all_arrived() {
        signal.notify();
    }
}

#[cfg(test)]
mod tests {
    use loom::cell::UnsafeCell;
    use loom::sync::atomic::{AtomicU32, AtomicU64, fence};
    use loom::sync::{Arc, Condvar, Mutex};

    use super::{Counter, Futex, Ordering, Relaxed, Release, arrive, has_arrived};

    impl Counter for AtomicU64 {
        fn load(&self, order: Ordering) -> u64 {
            self.load(order)
        }

        fn store(&self, value: u64, order: Ordering) {
            self.store(value, order);
        }
    }

    /// Its sleep has no time limit, so loom reports a lost wake-up as a deadlock.
    #[derive(Default)]
    struct ModelSignal {
        ticket: AtomicU32,
        sleepers: AtomicU32,
        kernel: Mutex<()>,
        queue: Condvar,
    }

    impl Futex for ModelSignal {
        fn fence(order: Ordering) {
            fence(order);
        }

        fn sleepers(&self, order: Ordering) -> u32 {
            self.sleepers.load(order)
        }

        fn add_sleepers(&self, change: i32, order: Ordering) {
            self.sleepers.fetch_add(change as u32, order);
        }

        fn ticket(&self, order: Ordering) -> u32 {
            self.ticket.load(order)
        }

        fn wake(&self) {
            self.ticket.fetch_add(1, Release);
            let _kernel = self.kernel.lock().unwrap();
            self.queue.notify_all();
        }

        fn sleep(&self, ticket: u32, _: bool) {
            let kernel = self.kernel.lock().unwrap();
            if self.ticket.load(Relaxed) == ticket {
                drop(self.queue.wait(kernel).unwrap());
            }
        }
    }

    #[derive(Default)]
    struct RankRecord {
        arrived: AtomicU64,
        slots: [UnsafeCell<u64>; 2],
    }

    /// Each round a rank writes one of its two slots, waits for the others, and reads theirs, as a channel does.
    #[allow(unsafe_code)]
    fn explore(ranks: usize, rounds: u64, preemptions: usize) {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(preemptions);
        model.check(move || {
            let shared =
                Arc::new(((0..ranks).map(|_| RankRecord::default()).collect::<Vec<_>>(), ModelSignal::default()));
            let run = move |rank: usize| {
                let (records, signal) = &*shared;
                for round in 1..=rounds {
                    let side = round as usize % 2;
                    let all_arrived = || records.iter().all(|record| has_arrived(&record.arrived, round));
                    // SAFETY: loom fails the test if this access races with another.
                    records[rank].slots[side].with_mut(|slot| unsafe { *slot = round });
                    arrive(&records[rank].arrived, round, signal, all_arrived);
                    while !all_arrived() {
                        signal.sleep_unless(true, all_arrived);
                    }
                    for record in records {
                        // SAFETY: as above.
                        assert_eq!(record.slots[side].with(|slot| unsafe { *slot }), round);
                    }
                }
            };
            let spawn = |rank| {
                let run = run.clone();
                loom::thread::spawn(move || run(rank))
            };
            let others: Vec<_> = (1..ranks).map(spawn).collect();
            run(0);
            others.into_iter().for_each(|other| other.join().unwrap());
        });
    }

    /// As the message thread and a rank that gives up use the wake signal: with no round, and so without the fence in
    /// `arrive`.
    #[test]
    fn a_notification_alone_is_not_missed() {
        loom::model(|| {
            let shared = Arc::new((AtomicU64::new(0), ModelSignal::default()));
            let theirs = Arc::clone(&shared);
            let notifier = loom::thread::spawn(move || {
                theirs.0.store(1, Release);
                theirs.1.notify();
            });
            let (flag, signal) = &*shared;
            while !has_arrived(flag, 1) {
                signal.sleep_unless(false, || has_arrived(flag, 1));
            }
            notifier.join().unwrap();
        });
    }

    #[test]
    fn three_ranks_meet_without_a_lost_wake_up() {
        explore(3, 1, 2);
    }

    #[test]
    fn a_slot_is_not_rewritten_while_it_is_read() {
        explore(2, 3, 1);
    }
}
