//! What each bucket costs, over some steps of one plan.

use std::sync::Arc;

use bucketline_core::{
    BucketRecord, BucketTiming, GroupTiming, Layout, PlanRecord, RankTiming, SparseStrategy, StepRecord,
};
use schemars::JsonSchema;
use serde::Serialize;

use super::spread::{Spread, commonest, mean, median};
use super::tick::{exposed_transfer_us, transfer_us};

/// What a bucket costs. Single figures are medians.
#[derive(Debug, Serialize, JsonSchema)]
#[schemars(rename = "BucketSummary")]
pub struct BucketRow {
    /// Its position in the plan.
    pub bucket: usize,
    pub(super) transfer_us: Spread,
    wait_us: f64,
    pub(super) exposed_us: f64,
    pub(super) bytes_sent: f64,
    bytes_per_second: Option<f64>,
    pub(super) last_parameter: Option<String>,
    rows: Option<f64>,
    strategy: Option<SparseStrategy>,
    /// If it is lossy, how many bytes fewer a rank sent than in an exact ring all-reduce.
    pub bytes_saved: Option<f64>,
    /// If it is lossy, its sampled relative error.
    pub error: Option<f64>,
    norm: Option<f64>,
    #[serde(skip)]
    pub(super) first_us: f64,
    pub(super) gather_us: Option<f64>,
    bytes_gathered: Option<f64>,
    #[serde(skip)]
    pub(super) ready_us: f64,
}

/// A row for each bucket that has timings.
pub(super) fn rows(plan: &PlanRecord, steps: &[Arc<StepRecord>]) -> Vec<BucketRow> {
    plan.buckets.iter().enumerate().filter_map(|(number, bucket)| row(number, bucket, steps)).collect()
}

fn row(number: usize, bucket: &BucketRecord, steps: &[Arc<StepRecord>]) -> Option<BucketRow> {
    // Gathered once, since in a large job each timing is a cache miss.
    let on_ranks = |step| on_ranks(step, number);
    let by_step: Vec<Vec<_>> = steps.iter().map(Arc::as_ref).map(on_ranks).collect();
    let spread = |figure: fn(&BucketTiming) -> u64| {
        Spread::of(by_step.iter().filter_map(|ranks| mean(ranks.iter().map(|(_, timing)| figure(timing)))))
    };
    let timings = || by_step.iter().flatten().map(|(_, timing)| timing);
    // The least is that of the rank that ended backward last. More than that is its lateness, not this bucket's cost.
    let exposed = by_step.iter().filter_map(|ranks| ranks.iter().map(|(r, t)| exposed_transfer_us(r, t)).min());
    let (transfer_us, bytes_sent) = (spread(transfer_us)?, spread(|timing| timing.bytes_sent)?.p50);
    let last_position = commonest(timings().filter_map(|timing| timing.last_parameter));
    let strategies = || timings().filter_map(|timing| timing.strategy);
    let strategy = commonest(strategies().map(|strategy| strategy as u8));
    let is_lossy = bucket.layout == Layout::Dense && (bucket.recipe.custom.is_some() || bucket.recipe.wire.is_some());
    let ranks = steps.first()?.ranks.len() as f64;
    let exact_bytes = 2.0 * (ranks - 1.0) / ranks * bucket.bytes as f64;
    let of_group = |figure: fn(&GroupTiming) -> f64| {
        median(by_step.iter().flatten().filter_map(|(rank, _)| rank.groups.get(number)).map(figure))
    };
    Some(BucketRow {
        bucket: number,
        transfer_us,
        wait_us: spread(|timing| timing.met_us.saturating_sub(timing.start_us))?.p50,
        exposed_us: median(exposed.map(|us| us as f64))?,
        bytes_sent,
        bytes_per_second: (transfer_us.p50 > 0.0).then(|| (1e6 * bytes_sent / transfer_us.p50).round()),
        last_parameter: last_position.and_then(|position| bucket.parameters.get(position as usize)).cloned(),
        rows: median(timings().filter_map(|timing| Some(timing.rows? as f64))),
        strategy: strategy.and_then(|commonest| strategies().find(|&strategy| strategy as u8 == commonest)),
        bytes_saved: is_lossy.then(|| of_group(|it| it.bytes_saved as f64).unwrap_or(exact_bytes - bytes_sent).round()),
        error: median(timings().filter_map(|timing| timing.error.map(f64::from))),
        norm: median(timings().filter_map(|timing| timing.norm.map(f64::from))),
        first_us: spread(|timing| timing.first_us)?.p50,
        gather_us: of_group(|group| group.gather_us as f64),
        bytes_gathered: of_group(|group| group.bytes_gathered as f64),
        ready_us: spread(|timing| timing.ready_us)?.p50,
    })
}

fn on_ranks(step: &StepRecord, bucket: usize) -> Vec<(&RankTiming, BucketTiming)> {
    step.ranks.iter().filter_map(|rank| Some((rank, *rank.buckets.get(bucket)?))).collect()
}
