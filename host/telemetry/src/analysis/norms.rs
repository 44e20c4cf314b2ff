//! The norms of the ranks' gradients, step by step.

use std::sync::Arc;

use bucketline_core::{RankTiming, StepRecord};
use schemars::JsonSchema;
use serde::Serialize;

/// The norm of each rank's own gradients in one step.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Norms {
    /// The step.
    pub step: u64,
    /// In rank order; none for a rank that brought no gradient, or one that was not finite.
    pub ranks: Vec<Option<f32>>,
}

impl Norms {
    /// Of one `bucket`, or of all together. Steps in which no norm was measured are left out.
    pub fn of(steps: &[Arc<StepRecord>], bucket: Option<usize>) -> Vec<Self> {
        let norm = |rank: &RankTiming| match bucket {
            Some(bucket) => rank.buckets.get(bucket)?.norm,
            None => Some(rank.gradient_norm()? as f32).filter(|norm| norm.is_finite()),
        };
        let of_step = |step: &Arc<StepRecord>| Self { step: step.step, ranks: step.ranks.iter().map(norm).collect() };
        steps.iter().map(of_step).filter(|norms| norms.ranks.iter().any(Option::is_some)).collect()
    }
}
