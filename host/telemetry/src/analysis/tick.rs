//! A step in a few figures.

use bucketline_core::{BucketTiming, RankTiming, StepRecord};
use schemars::JsonSchema;
use serde::Serialize;

use super::spread::mean;

/// A step in a few figures, which are means over the ranks.
#[derive(Clone, Copy, Debug, Serialize, JsonSchema)]
pub struct Tick {
    /// Counts from 0.
    pub step: u64,
    /// The plan that the step ran under.
    pub plan_version: u64,
    /// When it ended, since 1970 by rank 0's clock; none in an old record.
    pub ended_unix_us: Option<u64>,
    /// The factor that the loss was scaled by, where it is known.
    pub loss_scale: Option<f32>,
    /// The time from the end of the step before to the end of this one; none in the first step.
    pub step_us: Option<u64>,
    /// The time in bucketline's collectives between the step before and this backward.
    pub wait_before_us: u64,
    /// The most collectives that a rank made meanwhile on another backend, whose waits cannot be timed.
    pub unseen_collectives: u32,
    /// The time in backward's own work.
    pub backward_us: u64,
    /// How long the trainer then waited for reduction.
    pub exposed_us: u64,
    /// The time that buckets spent transferring.
    pub communication_us: u64,
    /// The share of that which came before the end of backward.
    pub hidden_share: Option<f64>,
    /// The bytes that a rank sent for the buckets.
    pub bytes_sent: u64,
    /// The greatest of the lossy buckets' relative errors, if they were sampled in this step.
    pub error: Option<f32>,
    /// The norm of a rank's own gradient, where it was measured and is finite.
    pub gradient_norm: Option<f32>,
    /// How many ranks skipped their batch.
    pub skipped_batches: usize,
    /// Whether some rank's gradients were infinite or NaN.
    pub overflowed: bool,
    /// Whether a loss scaler skipped the optimizer's step.
    pub skipped: bool,
}

impl Tick {
    /// One pass and no allocation, since the training thread calls it.
    pub(crate) fn of(step: &StepRecord, previous: Option<&Self>) -> Self {
        let (mut total, mut exposed, mut bytes, mut error) = (0.0, 0.0, 0.0, None);
        let (mut norms, mut ranks_with_norms) = (0.0, 0.0);
        for rank in &step.ranks {
            if let Some(norm) = rank.gradient_norm() {
                (norms, ranks_with_norms) = (norms + norm, ranks_with_norms + 1.0);
            }
            for bucket in &rank.buckets {
                total += transfer_us(bucket) as f64;
                exposed += exposed_transfer_us(rank, bucket) as f64;
                bytes += bucket.bytes_sent as f64;
                error = if bucket.error > error { bucket.error } else { error };
            }
        }
        let over_ranks =
            |time: fn(&RankTiming) -> Option<u64>| mean(step.ranks.iter().filter_map(time)).map(|us| us as u64);
        let backward_us = over_ranks(|rank| Some(rank.backward_us)).unwrap_or(0);
        let exposed_us = over_ranks(|rank| Some(rank.exposed_us)).unwrap_or(0);
        // An interval runs between two starts of backward, so it has the step before's backward and wait. Counted from
        // end to end, a delay falls into the step that it held up, and into the same one on all ranks.
        let previous = previous.filter(|previous| previous.step.checked_add(1) == Some(step.step));
        let end_to_end = |interval_us: u64| {
            let Some(previous) = previous else { return interval_us };
            let before_backward_us =
                interval_us.saturating_sub(previous.backward_us).saturating_sub(previous.exposed_us);
            before_backward_us.saturating_add(backward_us).saturating_add(exposed_us)
        };
        let step_us = over_ranks(|rank| rank.interval_us).map(end_to_end);
        // A host may wait while its device still works, and that costs nothing.
        let outside_us = step_us.unwrap_or(0).saturating_sub(backward_us).saturating_sub(exposed_us);
        Self {
            step: step.step,
            plan_version: step.plan_version,
            loss_scale: step.loss_scale,
            ended_unix_us: step.ended_unix_us,
            step_us,
            wait_before_us: over_ranks(|rank| Some(rank.wait_before_us)).unwrap_or(0).min(outside_us),
            unseen_collectives: step.ranks.iter().map(|rank| rank.unseen_collectives).max().unwrap_or(0),
            backward_us,
            exposed_us,
            communication_us: (total / step.ranks.len().max(1) as f64).round() as u64,
            hidden_share: (total > 0.0).then(|| 1.0 - exposed / total),
            bytes_sent: (bytes / step.ranks.len().max(1) as f64).round() as u64,
            error,
            gradient_norm: Some((norms / ranks_with_norms) as f32).filter(|norm| norm.is_finite()),
            skipped_batches: step.ranks.iter().filter(|rank| rank.skipped_batch).count(),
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
