//! Recent steps of one plan, in as little as a person needs.

use std::sync::Arc;

use bucketline_core::{PlanRecord, StepRecord};
use schemars::JsonSchema;
use serde::Serialize;

use super::buckets::{self, BucketRow};
use super::findings::{Evidence, Finding};
use super::gaps;
use super::ranks::{self, RankRow};
use super::spread::{Spread, mean, median};
use super::tick::Tick;

/// The most steps that a summary covers.
pub(crate) const SUMMARY_STEPS: usize = 200;

/// Figures and findings over up to 200 steps.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Summary {
    pub(crate) plan_version: u64,
    steps: usize,
    step_us: Option<Spread>,
    backward_us: Option<Spread>,
    exposed_us: Option<Spread>,
    communication_us: Option<Spread>,
    hidden_share: Option<Spread>,
    /// Means over the steps whose time is known. Unlike medians they add up, and count rare long waits.
    mean: Option<MeanTimes>,
    /// The share of those steps' total time that was exposed.
    exposed_share: Option<f64>,
    skipped_steps: usize,
    buckets: Vec<BucketRow>,
    ranks: Vec<RankRow>,
    pub(super) findings: Vec<Finding>,
}

/// Where an average step's time goes.
#[derive(Clone, Copy, Debug, Serialize, JsonSchema)]
struct MeanTimes {
    step_us: f64,
    backward_us: f64,
    exposed_us: f64,
}

impl MeanTimes {
    fn of(ticks: &[Tick]) -> Option<Self> {
        let timed = || ticks.iter().filter(|tick| tick.step_us.is_some());
        Some(Self {
            step_us: mean(timed().filter_map(|tick| tick.step_us))?,
            backward_us: mean(timed().map(|tick| tick.backward_us))?,
            exposed_us: mean(timed().map(|tick| tick.exposed_us))?,
        })
    }
}

impl Summary {
    /// `steps` are those of the `ticks` that ran under `plan` and are still kept whole.
    pub(crate) fn of(plan: &PlanRecord, ticks: &[Tick], steps: &[Arc<StepRecord>]) -> Self {
        let spread = |time: fn(&Tick) -> Option<u64>| Spread::of(ticks.iter().filter_map(time).map(|us| us as f64));
        let length = |tick: &Tick| tick.step_us.unwrap_or(tick.backward_us.saturating_add(tick.exposed_us)) as f64;
        let step_us = median(ticks.iter().map(length)).unwrap_or(0.0);
        let (buckets, ranks) = (buckets::rows(plan, steps), ranks::rows(steps, step_us));
        let (gaps, mean) = (gaps::usual(plan, steps), MeanTimes::of(ticks));
        let mean_step_us = mean.map_or(step_us, |mean| mean.step_us);
        let evidence = Evidence {
            plan,
            ticks,
            step_us,
            mean_step_us,
            whole_steps: steps.len(),
            gaps: &gaps,
            buckets: &buckets,
            ranks: &ranks,
        };
        Self {
            plan_version: plan.version,
            steps: ticks.len(),
            step_us: spread(|tick| tick.step_us),
            backward_us: spread(|tick| Some(tick.backward_us)),
            exposed_us: spread(|tick| Some(tick.exposed_us)),
            communication_us: spread(|tick| Some(tick.communication_us)),
            hidden_share: Spread::of(ticks.iter().filter_map(|tick| tick.hidden_share)),
            mean,
            exposed_share: mean.map(|mean| (mean.exposed_us / mean.step_us.max(1.0)).min(1.0)),
            skipped_steps: ticks.iter().filter(|tick| tick.is_wasted()).count(),
            findings: evidence.findings(),
            buckets,
            ranks,
        }
    }
}
