//! What the timed steps say of the job under the plan that holds.

use bucketline_policy::{Model, TimedStep};

use crate::sample::Sample;

/// A time has moved if it changed by this factor, by this share of a step, and by so many standard errors.
const MOVED_FACTOR: f64 = 1.3;
const MOVED_SHARE: f64 = 0.03;
const MOVED_ERRORS: f64 = 3.0;

/// The times of a whole step, in microseconds.
#[derive(Clone, Copy)]
pub struct Pace {
    /// Backward and the wait after it. Plans are judged by this, as reduction can slow backward itself down.
    pub step: Sample,
    pub backward: Sample,
    exposed: Sample,
    transfers: Sample,
}

impl Pace {
    /// Whichever is from more steps. Otherwise the earlier stays, so that a slow drift adds up.
    pub fn or_surer(self, later: Self) -> Self {
        if later.step.count > self.step.count { later } else { self }
    }

    /// Whether the link or the model is not what it was at `before`.
    pub fn has_moved_from(&self, before: &Self) -> bool {
        let moved = |now: Sample, then: Sample, error: f64| {
            let (low, high) = (now.median.min(then.median), now.median.max(then.median));
            let error = error.max(now.error_beside(then));
            high > MOVED_FACTOR * low && high - low > (MOVED_SHARE * self.step.median).max(MOVED_ERRORS * error)
        };
        // The exposed time is what is left of two noisy times, and looks steady while most steps leave nothing.
        moved(self.exposed, before.exposed, self.step.error_beside(before.step))
            || moved(self.backward, before.backward, 0.0)
            || moved(self.transfers, before.transfers, 0.0)
    }
}

/// The medians of one bucket.
pub struct Timing {
    pub ready_us: f64,
    pub transfer_us: f64,
    pub bytes_sent: f64,
}

pub struct Measured<'call> {
    steps: Vec<TimedStep<'call>>,
    buckets: u32,
}

impl<'call> Measured<'call> {
    /// None if there are too few steps to go by. The first is left out: under a new plan it pays for fresh memory.
    pub fn of(model: &Model<'call>) -> Option<Self> {
        let steps: Vec<_> = model.timed_steps().skip(1).collect();
        let buckets = model.parameters().filter_map(|parameter| parameter.bucket()).max()? + 1;
        (steps.len() >= 3).then_some(Self { steps, buckets })
    }

    pub fn pace(&self) -> Pace {
        Pace {
            step: self.sample(&|step| step.backward_us() + step.exposed_us()),
            backward: self.sample(&TimedStep::backward_us),
            exposed: self.sample(&TimedStep::exposed_us),
            transfers: self.sample(&|step| (0..self.buckets).map(|bucket| step.transfer_us(bucket)).sum()),
        }
    }

    /// In launch order.
    pub fn timings(&self) -> Vec<Timing> {
        let timing = |bucket| Timing {
            ready_us: self.sample(&|step| step.ready_us(bucket)).median,
            transfer_us: self.sample(&|step| step.transfer_us(bucket)).median,
            bytes_sent: self.sample(&|step| step.bytes_sent(bucket)).median,
        };
        (0..self.buckets).map(timing).collect()
    }

    fn sample(&self, value: &dyn Fn(TimedStep<'call>) -> u64) -> Sample {
        Sample::of(self.steps.iter().copied().map(value))
    }
}
