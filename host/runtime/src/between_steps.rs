//! Times what holds the trainer up between the end of one step and the next backward.

use std::time::{Duration, Instant};

use bucketline_collectives::WaitClock;
use bucketline_core::RankTiming;
use bucketline_cuda::Interval;

use crate::timings::OwnTiming;

/// Of a long evaluation's broadcasts on devices, only so many are timed.
const MOST_INTERVALS: usize = 256;

pub struct BetweenSteps {
    /// That of the trainer's thread.
    clock: WaitClock,
    /// None before the first step, since setting up is no part of one.
    stretch: Option<Stretch>,
}

struct Stretch {
    began: Instant,
    /// What the clock showed when it was last read.
    reading: Duration,
    waited: Duration,
    processor_time: Option<Duration>,
    unseen_collectives: u32,
    on_devices: Vec<Interval>,
}

impl Default for BetweenSteps {
    fn default() -> Self {
        Self { clock: WaitClock::of_this_thread(), stretch: None }
    }
}

impl BetweenSteps {
    /// A step has ended, of which `closing` came after its exposed time.
    pub fn begin(&mut self, closing: Duration) {
        let (now, reading, processor_time) = (Instant::now(), self.clock.waited(), self.clock.processor_time());
        self.stretch = Some(Stretch {
            began: now.checked_sub(closing).unwrap_or(now),
            reading,
            waited: closing,
            processor_time,
            unseen_collectives: 0,
            on_devices: Vec::new(),
        });
    }

    /// The calling thread is the trainer's.
    pub fn follow_this_thread(&mut self) {
        if !self.clock.is_this_threads() {
            let earlier = std::mem::replace(&mut self.clock, WaitClock::of_this_thread());
            if let Some(stretch) = &mut self.stretch {
                stretch.waited += earlier.waited() - stretch.reading;
                (stretch.reading, stretch.processor_time) = (self.clock.waited(), None);
            }
        }
    }

    pub fn note_unseen_collectives(&mut self, count: u32) {
        self.stretch.iter_mut().for_each(|stretch| stretch.unseen_collectives = count);
    }

    /// A device spends these `intervals` in collectives that the host does not wait for.
    pub fn note_on_device(&mut self, intervals: Vec<Interval>) {
        if let Some(stretch) = self.stretch.as_mut().filter(|stretch| stretch.on_devices.len() < MOST_INTERVALS) {
            stretch.on_devices.extend(intervals);
        }
    }

    /// Backward begins. Returns the timing of its step so far.
    pub fn end(&mut self) -> OwnTiming {
        let Some(stretch) = self.stretch.take() else { return OwnTiming::default() };
        let waited = stretch.waited + (self.clock.waited() - stretch.reading);
        let idle = |earlier| {
            let busy = self.clock.processor_time()?.saturating_sub(earlier);
            Some(stretch.began.elapsed().saturating_sub(waited + busy).as_micros() as u64)
        };
        let timing = RankTiming {
            wait_before_us: waited.as_micros() as u64,
            unseen_collectives: stretch.unseen_collectives,
            idle_us: stretch.processor_time.filter(|_| stretch.unseen_collectives > 0).and_then(idle),
            ..RankTiming::default()
        };
        OwnTiming { timing, device_waits: stretch.on_devices, ..OwnTiming::default() }
    }
}
