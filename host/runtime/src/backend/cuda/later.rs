//! What the host reads once a device has got there.

use std::sync::Arc;

use bucketline_collectives::Result;
use bucketline_cuda::{Event, Gpu, Interval, Sketches, Words};
use bucketline_kernels::Sketch;

use crate::backend::interface::{BucketTimes, Later, StepTimes};

/// One device in one step.
#[derive(Clone)]
pub struct DeviceStep {
    pub gpu: Arc<Gpu>,
    /// The start of backward.
    pub origin: Event,
    /// A word for each parameter, which is set if this rank's gradient is infinite or NaN.
    pub overflows: Words,
    pub parameters: usize,
}

pub struct StepEvents {
    pub step: DeviceStep,
    /// The end of backward.
    pub end: Event,
    pub last_origin: Option<Event>,
}

pub struct BucketEvents {
    pub origin: Event,
    pub first: Option<Event>,
    pub ready: Option<Event>,
    pub collective: Interval,
}

pub struct Overflows {
    pub step: DeviceStep,
    pub done: Event,
}

impl DeviceStep {
    fn overflowed(&self) -> impl Iterator<Item = usize> {
        (0..self.parameters).filter(|&parameter| self.overflows.get(parameter) != 0)
    }
}

fn have_come<'a>(mut events: impl Iterator<Item = &'a Event>) -> Result<bool> {
    events.try_fold(true, |all, event| Ok(all && event.is_done()?))
}

impl Later<StepTimes> for StepEvents {
    fn get(&self) -> Result<Option<StepTimes>> {
        let origin = &self.step.origin;
        if !have_come([origin, &self.end].into_iter().chain(&self.last_origin))? {
            return Ok(None);
        }
        Ok(Some(StepTimes {
            interval_us: self.last_origin.as_ref().map(|last| origin.us_since(last)).transpose()?,
            backward_us: self.end.us_since(origin)?,
            overflowed: self.step.overflowed().next().is_some(),
        }))
    }
}

impl Later<BucketTimes> for BucketEvents {
    fn get(&self) -> Result<Option<BucketTimes>> {
        let Self { origin, first, ready, collective } = self;
        if !have_come([&collective.end, origin].into_iter().chain(first).chain(ready))? {
            return Ok(None);
        }
        let (start, end) = (collective.start.us_since(origin)?, collective.end.us_since(origin)?);
        let before = |event: &Option<Event>, limit: u64| {
            event.as_ref().map_or(Ok(limit), |event| event.us_since(origin).map(|us| us.min(limit)))
        };
        let ready = before(ready, start)?;
        Ok(Some([before(first, ready)?, ready, start, end]))
    }
}

impl Later<Vec<usize>> for Overflows {
    fn get(&self) -> Result<Option<Vec<usize>>> {
        Ok(self.done.is_done()?.then(|| self.step.overflowed().collect()))
    }

    fn wait(&self) -> Result<()> {
        self.step.gpu.wait(&self.done)
    }
}

/// With the number of runs.
impl Later<Vec<Sketch>> for (Sketches, usize) {
    fn get(&self) -> Result<Option<Vec<Sketch>>> {
        Ok(self.0.are_done().then(|| (0..self.1).map(|run| self.0.get(run)).collect()))
    }
}
