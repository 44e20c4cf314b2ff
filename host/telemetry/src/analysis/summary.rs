//! Recent steps of one plan, in as little as a person needs.

use std::sync::Arc;

use bucketline_core::{PlanRecord, StepRecord};
use schemars::JsonSchema;
use serde::Serialize;

use super::buckets::{self, BucketRow};
use super::findings::{Evidence, Finding};
use super::ranks::{self, RankRow};
use super::spread::{Spread, median};
use super::tick::Tick;

/// The most steps that a summary covers.
pub(crate) const SUMMARY_STEPS: usize = 200;

/// Figures and findings over up to 200 steps of one plan.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Summary {
    plan_version: u64,
    steps: usize,
    step_us: Option<Spread>,
    backward_us: Option<Spread>,
    exposed_us: Option<Spread>,
    communication_us: Option<Spread>,
    hidden_share: Option<Spread>,
    skipped_steps: usize,
    buckets: Vec<BucketRow>,
    ranks: Vec<RankRow>,
    pub(super) findings: Vec<Finding>,
}

impl Summary {
    /// `steps` are those of the `ticks` that are still kept whole. All ran under `plan`.
    pub(crate) fn of(plan: &PlanRecord, ticks: &[Tick], steps: &[Arc<StepRecord>]) -> Self {
        let spread = |time: fn(&Tick) -> Option<u64>| Spread::of(ticks.iter().filter_map(time).map(|us| us as f64));
        let length = |tick: &Tick| tick.step_us.unwrap_or(tick.backward_us.saturating_add(tick.exposed_us)) as f64;
        let step_us = median(ticks.iter().map(length)).unwrap_or(0.0);
        let (buckets, ranks) = (buckets::rows(plan, steps), ranks::rows(steps, step_us));
        let evidence = Evidence { plan, ticks, step_us, whole_steps: steps.len(), buckets: &buckets, ranks: &ranks };
        Self {
            plan_version: plan.version,
            steps: ticks.len(),
            step_us: spread(|tick| tick.step_us),
            backward_us: spread(|tick| Some(tick.backward_us)),
            exposed_us: spread(|tick| Some(tick.exposed_us)),
            communication_us: spread(|tick| Some(tick.communication_us)),
            hidden_share: Spread::of(ticks.iter().filter_map(|tick| tick.hidden_share)),
            skipped_steps: ticks.iter().filter(|tick| tick.is_wasted()).count(),
            findings: evidence.findings(),
            buckets,
            ranks,
        }
    }
}
