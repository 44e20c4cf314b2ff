//! How long each thread has been held up in collectives and messages.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

thread_local! {
    static CLOCK: WaitClock = WaitClock(Arc::default());
    static IS_RUNNING: Cell<bool> = const { Cell::new(false) };
}

/// Runs while its thread makes a collective on any channel, or waits for one or for a message. Any thread can read it.
#[derive(Clone)]
pub struct WaitClock(Arc<AtomicU64>);

impl WaitClock {
    /// The calling thread's.
    pub fn of_this_thread() -> Self {
        // A thread that is ending may have lost its own.
        CLOCK.try_with(Self::clone).unwrap_or_else(|_| Self(Arc::default()))
    }

    /// Whether it is the calling thread's.
    pub fn is_this_threads(&self) -> bool {
        CLOCK.try_with(|own| Arc::ptr_eq(&own.0, &self.0)).unwrap_or(false)
    }

    /// The total of the waits that have ended.
    pub fn waited(&self) -> Duration {
        Duration::from_nanos(self.0.load(Relaxed))
    }

    /// How long its thread has run on a processor. Only that thread can tell.
    pub fn processor_time(&self) -> Option<Duration> {
        self.is_this_threads().then(|| clock_gettime(ClockId::ThreadCPUTime).try_into().ok())?
    }
}

/// This thread's clock runs until it is dropped.
pub(crate) struct Waiting(Instant);

impl Waiting {
    /// Nothing if the clock is running already.
    pub fn begin() -> Option<Self> {
        (!IS_RUNNING.replace(true)).then(|| Self(Instant::now()))
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        IS_RUNNING.set(false);
        _ = CLOCK.try_with(|clock| clock.0.fetch_add(self.0.elapsed().as_nanos() as u64, Relaxed));
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn a_wait_within_a_wait_counts_once_and_another_threads_does_not_count() {
        let wait = || {
            let _waits = [Waiting::begin(), Waiting::begin()];
            thread::sleep(Duration::from_millis(5));
        };
        let (clock, start) = (WaitClock::of_this_thread(), Instant::now());
        wait();
        let waited = clock.waited();
        assert!((Duration::from_millis(5)..=start.elapsed()).contains(&waited));
        thread::spawn(wait).join().unwrap();
        assert_eq!(clock.waited(), waited);
    }
}
