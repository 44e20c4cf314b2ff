//! Recent steps, in as little as a person needs.

use std::sync::Arc;

use bucketline_core::{JobRecord, PlanRecord, StepRecord};
use schemars::JsonSchema;
use serde::Serialize;

use super::buckets::{self, BucketRow};
use super::findings::{Evidence, Finding};
use super::incidents::Incidents;
use super::ranks::{self, RankRow};
use super::spread::{Spread, mean, median};
use super::tick::Tick;

/// The most steps that a summary covers.
pub(crate) const SUMMARY_STEPS: usize = 200;

/// Figures and findings over up to 200 steps.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Summary {
    pub(crate) plan_version: u64,
    /// None for an old record.
    job: Option<Arc<JobRecord>>,
    steps: usize,
    /// How many of them ran under that plan, which is the last one's.
    plan_steps: usize,
    step_us: Option<Spread>,
    wait_before_us: Option<Spread>,
    backward_us: Option<Spread>,
    exposed_us: Option<Spread>,
    communication_us: Option<Spread>,
    hidden_share: Option<Spread>,
    bytes_sent: Option<Spread>,
    error: Option<Spread>,
    gradient_norm: Option<Spread>,
    /// Means over the steps whose time is known. Unlike medians they add up, and count rare long waits.
    mean: Option<MeanTimes>,
    /// The share of those steps' total time that was exposed.
    exposed_share: Option<f64>,
    /// The same, with the waits before backward.
    lost_share: Option<f64>,
    /// The share of the steps with collectives on another backend before them, whose waits cannot be timed.
    unseen_share: f64,
    skipped_steps: usize,
    /// In the plan's order.
    pub buckets: Vec<BucketRow>,
    ranks: Vec<RankRow>,
    /// Those on health, and then those on time, the costliest first.
    pub findings: Vec<Finding>,
}

/// What a summary needs to know beyond its own steps.
#[derive(Default)]
pub(crate) struct Run {
    pub(crate) job: Option<Arc<JobRecord>>,
    pub(crate) incidents: Incidents,
}

/// Where an average step's time goes.
#[derive(Clone, Copy, Debug, Serialize, JsonSchema)]
struct MeanTimes {
    step_us: f64,
    wait_before_us: f64,
    backward_us: f64,
    exposed_us: f64,
}

impl MeanTimes {
    fn of(ticks: &[Tick]) -> Option<Self> {
        let timed = || ticks.iter().filter(|tick| tick.step_us.is_some());
        Some(Self {
            step_us: mean(timed().filter_map(|tick| tick.step_us))?,
            wait_before_us: mean(timed().map(|tick| tick.wait_before_us))?,
            backward_us: mean(timed().map(|tick| tick.backward_us))?,
            exposed_us: mean(timed().map(|tick| tick.exposed_us))?,
        })
    }
}

impl Summary {
    /// `steps` are those of the `ticks` that are still kept whole, and the last tick ran under `plan`.
    pub(crate) fn of(run: Run, plan: &PlanRecord, ticks: &[Tick], steps: &[Arc<StepRecord>]) -> Self {
        let spread = |time: fn(&Tick) -> Option<u64>| Spread::of(ticks.iter().filter_map(time).map(|us| us as f64));
        let length = |tick: &Tick| tick.step_us.unwrap_or(tick.backward_us.saturating_add(tick.exposed_us)) as f64;
        let step_us = median(ticks.iter().map(length)).unwrap_or(0.0);
        let under_plan =
            &steps[steps.len() - steps.iter().rev().take_while(|step| step.plan_version == plan.version).count()..];
        let (buckets, ranks, mean) =
            (buckets::rows(plan, under_plan), ranks::rows(steps, step_us), MeanTimes::of(ticks));
        let evidence = Evidence {
            job: run.job.as_deref(),
            incidents: &run.incidents,
            plan,
            ticks,
            steps,
            plan_steps: under_plan.len(),
            step_us,
            mean_step_us: mean.map_or(step_us, |mean| mean.step_us),
            buckets: &buckets,
            ranks: &ranks,
        };
        let share = |us: fn(&MeanTimes) -> f64| mean.map(|mean| (us(&mean) / mean.step_us.max(1.0)).min(1.0));
        let count = |holds: &dyn Fn(&Tick) -> bool| ticks.iter().filter(|tick| holds(tick)).count();
        Self {
            plan_version: plan.version,
            steps: ticks.len(),
            plan_steps: count(&|tick| tick.plan_version == plan.version),
            step_us: spread(|tick| tick.step_us),
            wait_before_us: spread(|tick| Some(tick.wait_before_us)),
            backward_us: spread(|tick| Some(tick.backward_us)),
            exposed_us: spread(|tick| Some(tick.exposed_us)),
            communication_us: spread(|tick| Some(tick.communication_us)),
            hidden_share: Spread::of(ticks.iter().filter_map(|tick| tick.hidden_share)),
            bytes_sent: spread(|tick| Some(tick.bytes_sent)),
            error: Spread::of(ticks.iter().filter_map(|tick| tick.error.map(f64::from))),
            gradient_norm: Spread::of(ticks.iter().filter_map(|tick| tick.gradient_norm.map(f64::from))),
            mean,
            exposed_share: share(|mean| mean.exposed_us),
            lost_share: share(|mean| mean.exposed_us + mean.wait_before_us),
            unseen_share: count(&|tick| tick.unseen_collectives > 0) as f64 / ticks.len().max(1) as f64,
            skipped_steps: count(&Tick::is_wasted),
            findings: evidence.findings(),
            buckets,
            ranks,
            job: run.job,
        }
    }
}
