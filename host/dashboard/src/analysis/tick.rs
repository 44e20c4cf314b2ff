//! A step in a few figures.

use bucketline_core::{BucketTiming, RankTiming, StepRecord};
use serde::Serialize;

use super::spread::mean;

/// Times are means over the ranks.
#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct Tick {
    pub(crate) step: u64,
    pub(crate) plan_version: u64,
    pub(crate) loss_scale: Option<f32>,
    pub(crate) step_us: Option<u64>,
    pub(crate) backward_us: u64,
    pub(crate) exposed_us: u64,
    pub(crate) communication_us: u64,
    pub(crate) hidden_share: Option<f64>,
    pub(crate) overflowed: bool,
    /// A step's record does not say this; whoever saw the event fills it in.
    pub(crate) skipped: bool,
}

impl Tick {
    /// One pass and no allocation, since the training thread calls it.
    pub(crate) fn of(step: &StepRecord) -> Self {
        let (mut total, mut exposed) = (0.0, 0.0);
        for rank in &step.ranks {
            for bucket in &rank.buckets {
                total += transfer_us(bucket) as f64;
                exposed += exposed_transfer_us(rank, bucket) as f64;
            }
        }
        let over_ranks =
            |time: fn(&RankTiming) -> Option<u64>| mean(step.ranks.iter().filter_map(time)).map(|us| us as u64);
        Self {
            step: step.step,
            plan_version: step.plan_version,
            loss_scale: step.loss_scale,
            step_us: over_ranks(|rank| rank.interval_us),
            backward_us: over_ranks(|rank| Some(rank.backward_us)).unwrap_or(0),
            exposed_us: over_ranks(|rank| Some(rank.exposed_us)).unwrap_or(0),
            communication_us: (total / step.ranks.len().max(1) as f64).round() as u64,
            hidden_share: (total > 0.0).then(|| 1.0 - exposed / total),
            overflowed: step.ranks.iter().any(|rank| rank.overflowed),
            skipped: false,
        }
    }

    pub(super) fn is_wasted(&self) -> bool {
        self.skipped || self.overflowed
    }
}

pub(super) fn transfer_us(bucket: &BucketTiming) -> u64 {
    bucket.end_us.saturating_sub(bucket.met_us)
}

/// The part of the transfer that came after the end of `rank`'s backward.
pub(super) fn exposed_transfer_us(rank: &RankTiming, bucket: &BucketTiming) -> u64 {
    bucket.end_us.saturating_sub(bucket.met_us.max(rank.backward_us))
}
