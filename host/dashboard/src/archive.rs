//! A model's past, whether it comes from a live job or from a record.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use bucketline_core::{PlanRecord, StepRecord};

use crate::analysis::{Summary, Tick, Trace};
use crate::refusal::Refusal;

/// The most ticks in one answer, and the most that a live job keeps.
pub(crate) const MAX_TICKS: usize = 4096;
const MAX_SUMMARY_TIMINGS: usize = 1 << 20;
const MAX_SKIPPED_KEPT: usize = 1 << 20;

/// The `last` steps up to and including step `until`.
#[derive(Clone, Copy)]
pub(crate) struct Window {
    pub(crate) last: usize,
    pub(crate) until: u64,
}

impl Window {
    /// This window of `items`, which are in the order of their steps, or as much of its end as has `max_timings`
    /// bucket timings; but one item always fits. `describe` gives an item's step and its number of timings.
    pub(crate) fn of<T>(self, items: &[T], max_timings: usize, describe: impl Fn(&T) -> (u64, usize)) -> &[T] {
        let items = &items[..items.partition_point(|item| describe(item).0 <= self.until)];
        let mut timings = 0;
        let fits = |(at, item): &(usize, &T)| {
            timings += describe(item).1;
            timings <= max_timings || *at == 0
        };
        &items[items.len() - items.iter().rev().take(self.last).enumerate().take_while(fits).count()..]
    }
}

/// Lists are oldest first. A call may read a file, unless it cannot fail.
pub(crate) trait Archive: Send + Sync {
    fn plan(&self, version: u64) -> Result<Option<Arc<PlanRecord>>, Refusal>;

    /// As [`Window::of`] picks them.
    fn steps(&self, window: Window, max_timings: usize) -> Result<Vec<Arc<StepRecord>>, Refusal>;

    fn ticks(&self, window: Window) -> Result<Vec<Tick>, Refusal>;

    /// The last ticks under one plan, as many as a summary covers.
    fn ticks_under(&self, plan_version: u64, until: u64) -> Result<Vec<Tick>, Refusal>;

    /// The first and the last of the steps that are kept whole.
    fn kept_steps(&self) -> Option<RangeInclusive<u64>>;

    fn totals(&self) -> Totals;
}

impl dyn Archive {
    pub(crate) fn summary(&self, plan_version: u64, until: u64) -> Result<Summary, Refusal> {
        let plan = self.plan(plan_version)?.ok_or(Refusal::NoSuchPlan(plan_version))?;
        let ticks = self.ticks_under(plan_version, until)?;
        let window = Window { last: ticks.len(), until: ticks.last().map_or(0, |tick| tick.step) };
        let mut steps = self.steps(window, MAX_SUMMARY_TIMINGS)?;
        steps.retain(|step| step.plan_version == plan_version);
        Ok(Summary::of(&plan, &ticks, &steps))
    }

    pub(crate) fn trace(&self, steps: Vec<Arc<StepRecord>>) -> Result<Trace, Refusal> {
        let mut plans = BTreeMap::new();
        for version in BTreeSet::from_iter(steps.iter().map(|step| step.plan_version)) {
            plans.extend(self.plan(version)?.map(|plan| (version, plan)));
        }
        Ok(Trace { steps, plans })
    }
}

/// Sums over a whole run.
#[derive(Clone, Copy, Default)]
pub(crate) struct Totals {
    pub(crate) steps: u64,
    pub(crate) skipped_steps: u64,
    pub(crate) faults: u64,
    pub(crate) step_us: f64,
    pub(crate) backward_us: f64,
    pub(crate) exposed_us: f64,
    pub(crate) communication_us: f64,
    /// The latest.
    pub(crate) loss_scale: Option<f32>,
}

/// Keeps the totals, and which steps were skipped: that news may come before a step's own, or after it.
#[derive(Default)]
pub(crate) struct Tally {
    pub(crate) totals: Totals,
    skipped: BTreeSet<u64>,
}

impl Tally {
    pub(crate) fn add(&mut self, tick: &Tick) {
        let totals = &mut self.totals;
        totals.steps += 1;
        totals.step_us += tick.step_us.unwrap_or(0) as f64;
        totals.backward_us += tick.backward_us as f64;
        totals.exposed_us += tick.exposed_us as f64;
        totals.communication_us += tick.communication_us as f64;
        totals.loss_scale = tick.loss_scale;
    }

    /// Two optimizers may each skip the same step.
    pub(crate) fn skip(&mut self, step: u64) {
        self.totals.skipped_steps += u64::from(self.skipped.insert(step));
        if self.skipped.len() > MAX_SKIPPED_KEPT {
            self.skipped.pop_first();
        }
    }

    pub(crate) fn marked(&self, tick: &Tick) -> Tick {
        Tick { skipped: self.skipped.contains(&tick.step), ..*tick }
    }
}
