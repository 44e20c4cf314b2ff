//! A model's past, whether it comes from a live job or from a record.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use bucketline_core::{JobRecord, LogRecord, PlanRecord, StepRecord, SwapRecord};

use crate::analysis::{Incidents, Norms, Run, SUMMARY_STEPS, Status, Summary, Tick, Trace};
use crate::error::RecordError;
use crate::totals::Totals;

/// The most ticks in one answer, and the most that a live job keeps.
pub const MAX_TICKS: usize = 4096;
const MAX_SUMMARY_TIMINGS: usize = 1 << 20;

/// The `last` steps up to and including step `until`.
#[derive(Clone, Copy)]
pub struct Window {
    /// How many steps, at most.
    pub last: usize,
    /// The last step that may be among them.
    pub until: u64,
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

/// A model's past. Lists are oldest first. A call may read a file, unless it cannot fail.
pub trait Archive: Send + Sync {
    /// The plan that holds now, or that held last.
    fn latest_plan(&self) -> Arc<PlanRecord>;

    /// The plan of that version, if it is kept.
    fn plan(&self, version: u64) -> Result<Option<Arc<PlanRecord>>, RecordError>;

    /// The steps in `window`, or as many of the last as have `max_timings` bucket timings; but one step always fits.
    fn steps(&self, window: Window, max_timings: usize) -> Result<Vec<Arc<StepRecord>>, RecordError>;

    /// The ticks in `window`.
    fn ticks(&self, window: Window) -> Result<Vec<Tick>, RecordError>;

    /// The last ticks under one plan, as many as a summary covers.
    fn ticks_under(&self, plan_version: u64, until: u64) -> Result<Vec<Tick>, RecordError>;

    /// The first and the last of the steps that are kept whole.
    fn kept_steps(&self) -> Option<RangeInclusive<u64>>;

    /// The history of swaps.
    fn swaps(&self) -> Vec<Arc<SwapRecord>>;

    /// The guests' most recent lines.
    fn log(&self) -> Vec<Arc<LogRecord>>;

    /// Sums over the whole run.
    fn totals(&self) -> Totals;

    /// How the job is now. It waits for no rank.
    fn status(&self) -> Status;

    /// Where and when the job ran, unless this is an old record.
    fn job(&self) -> Option<Arc<JobRecord>>;

    /// What has gone wrong with the gradients or the weights.
    fn incidents(&self) -> Incidents;

    /// Figures and findings over the last steps up to `until` that ran under the same policies. Those may change their
    /// plan every few steps; the buckets' rows are those of the last.
    fn latest_summary(&self, until: u64) -> Result<Option<Summary>, RecordError> {
        let mut ticks = self.ticks(Window { last: SUMMARY_STEPS, until })?;
        let last = ticks.last().map_or_else(|| self.latest_plan().version, |tick| tick.plan_version);
        let first = self.swaps().iter().filter_map(|swap| swap.plan_version).filter(|&version| version <= last).max();
        ticks.retain(|tick| Some(tick.plan_version) >= first);
        self.plan(last)?.map(|plan| summarise(self, &plan, &ticks, until)).transpose()
    }

    /// Figures and findings over a plan's last steps up to `until`, if that plan is kept.
    fn summary(&self, plan_version: u64, until: u64) -> Result<Option<Summary>, RecordError> {
        let Some(plan) = self.plan(plan_version)? else { return Ok(None) };
        summarise(self, &plan, &self.ticks_under(plan_version, until)?, until).map(Some)
    }

    /// The same over the last steps under the swap `id`, if it was applied and a plan of it is kept. It reaches back
    /// over all of its plans.
    fn summary_of_swap(&self, id: u64) -> Result<Option<Summary>, RecordError> {
        let swaps = self.swaps();
        let Some(first) = swaps.iter().find(|swap| swap.id == id).and_then(|swap| swap.plan_version) else {
            return Ok(None);
        };
        let next = swaps.iter().filter_map(|swap| swap.plan_version).filter(|&version| version > first).min();
        let last = next.map_or_else(|| self.latest_plan().version, |next| next - 1);
        let mut ticks = Vec::new();
        for version in (first..=last).rev().take(SUMMARY_STEPS) {
            if ticks.len() < SUMMARY_STEPS {
                ticks.splice(..0, self.ticks_under(version, u64::MAX)?);
            }
        }
        let ticks = &ticks[ticks.len().saturating_sub(SUMMARY_STEPS)..];
        let plan = self.plan(ticks.last().map_or(last, |tick| tick.plan_version))?;
        plan.map(|plan| summarise(self, &plan, ticks, u64::MAX)).transpose()
    }

    /// The ranks' norms in `window`. Those of one `bucket` are only from the steps under the last one's plan.
    fn norms(&self, window: Window, bucket: Option<usize>) -> Result<Vec<Norms>, RecordError> {
        let mut steps = self.steps(window, MAX_SUMMARY_TIMINGS)?;
        if let Some(version) = steps.last().map(|step| step.plan_version).filter(|_| bucket.is_some()) {
            steps.retain(|step| step.plan_version == version);
        }
        Ok(Norms::of(&steps, bucket))
    }

    /// `steps` as a trace, with the names that their plans give.
    fn trace(&self, steps: Vec<Arc<StepRecord>>) -> Result<Trace, RecordError> {
        let mut plans = BTreeMap::new();
        for version in BTreeSet::from_iter(steps.iter().map(|step| step.plan_version)) {
            plans.extend(self.plan(version)?.map(|plan| (version, plan)));
        }
        Ok(Trace { steps, plans })
    }
}

/// An incident may have failed its step, so those count up to `until` and not only up to the last tick.
fn summarise(
    archive: &(impl Archive + ?Sized),
    plan: &PlanRecord,
    ticks: &[Tick],
    until: u64,
) -> Result<Summary, RecordError> {
    let window = Window { last: ticks.len(), until: ticks.last().map_or(0, |tick| tick.step) };
    let mut steps = archive.steps(window, MAX_SUMMARY_TIMINGS)?;
    steps.retain(|step| ticks.first().is_some_and(|first| step.step >= first.step));
    let run = Run { job: archive.job(), incidents: archive.incidents().until(until) };
    Ok(Summary::of(run, plan, ticks, &steps))
}
