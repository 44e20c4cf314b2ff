//! What a waiting thread does about deadlocks.

use std::collections::BTreeMap;
use std::process;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::activity::Activity;
use super::graph::{BlockedCall, Deadlock};
use super::stalls;
use super::threads::{is_progress_thread, threads};

/// Shorter waits cost nothing.
const FIRST_LOOK: Duration = Duration::from_millis(400);
const BETWEEN_LOOKS: Duration = Duration::from_millis(150);
/// A deadlock must be seen for this long. That takes in the ranks that come a moment later, and spares a thread that
/// looks idle but has just been given work.
const CONFIRMATION: Duration = Duration::from_millis(600);
const MOST_NAME_BYTES: usize = 60;

struct Waiter {
    process: u32,
    thread: u64,
    call: BlockedCall,
}

struct Waiters {
    by_ticket: BTreeMap<u64, Waiter>,
    /// Counts the waits that have been entered here or have left.
    changes: u64,
}

static WAITERS: Mutex<Waiters> = Mutex::new(Waiters { by_ticket: BTreeMap::new(), changes: 0 });

impl Waiters {
    /// A forked child inherits the entries of threads that it does not have.
    fn own(&self) -> impl Iterator<Item = &Waiter> {
        self.by_ticket.values().filter(|waiter| waiter.process == process::id())
    }

    fn distinct_calls(&self) -> Vec<BlockedCall> {
        let calls: BTreeMap<_, _> = self.own().map(|waiter| (waiter.call.position, &waiter.call)).collect();
        calls.into_values().cloned().collect()
    }
}

/// Lives as long as one wait of one thread.
#[derive(Default)]
pub struct Watch {
    next_look: Option<Instant>,
    ticket: Option<u64>,
    /// What the channel was blocked in a slice ago.
    blocked: Option<BlockedCall>,
    /// The channels that had a deadlock before this wait.
    earlier: Vec<u64>,
    suspected_since: Option<Instant>,
}

impl Watch {
    /// To be called after each slice of waiting for a channel's work. A deadlock ends that work with an error.
    pub fn wait_on(&mut self, activity: &Activity) {
        // The present call might be later than the awaited one, if that has just ended. The last slice's cannot.
        if !is_progress_thread()
            && let Some(call) = std::mem::replace(&mut self.blocked, activity.blocked())
        {
            self.wait_in(call);
        }
    }

    /// To be called now and then while this thread waits in `call`. Returns the deadlock that the call is part of.
    pub fn wait_in(&mut self, call: BlockedCall) -> Option<Deadlock> {
        let now = Instant::now();
        if self.next_look.is_none() {
            self.earlier = stalls::all_posted().map(|(channel, _)| channel).collect();
        }
        if now < *self.next_look.get_or_insert(now + FIRST_LOOK) {
            return None;
        }
        self.next_look = Some(now + BETWEEN_LOOKS);
        let found = self.found_by_others(call.position.channel).or_else(|| {
            let suspected = self.post_stall(call);
            self.suspected_since = suspected.as_ref().and(self.suspected_since.or(Some(now)));
            suspected.filter(|_| self.suspected_since.is_some_and(|since| now - since >= CONFIRMATION))
        });
        found.inspect(stalls::spread)
    }

    fn found_by_others(&self, channel: u64) -> Option<Deadlock> {
        let new = stalls::all_posted().filter(|(posted_on, _)| !self.earlier.contains(posted_on));
        new.map(|(_, deadlock)| deadlock).find(|deadlock| deadlock.channels.contains(&channel))
    }

    fn post_stall(&mut self, call: BlockedCall) -> Option<Deadlock> {
        let threads = threads();
        let waiter = Waiter { process: process::id(), thread: (threads.current)(), call };
        let mut waiters = WAITERS.lock();
        let ticket = *self.ticket.get_or_insert_with(|| {
            waiters.changes += 1;
            waiters.changes
        });
        waiters.by_ticket.insert(ticket, waiter);
        let (waiting, changes): (Vec<u64>, _) = (waiters.own().map(|waiter| waiter.thread).collect(), waiters.changes);
        drop(waiters);

        let shortened = |name: String| name[..name.floor_char_boundary(MOST_NAME_BYTES)].to_owned();
        let active_thread = (threads.find_active)(&waiting).map(shortened);
        // While this lock is held, none of those threads can leave its wait and begin another call.
        let waiters = WAITERS.lock();
        (waiters.changes == changes).then(|| stalls::post(waiters.distinct_calls(), active_thread))?
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            let mut waiters = WAITERS.lock();
            waiters.by_ticket.remove(&ticket);
            waiters.changes += 1;
            stalls::withdraw();
        }
    }
}
