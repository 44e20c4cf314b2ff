//! Plans and timings as people and the HTTP API see them.

use bucketline_kernels::DType;
use serde::{Deserialize, Serialize};

use crate::{Layout, Recipe};

/// A plan, with parameters by name.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct PlanRecord {
    /// Counts from 0, which is the plan made from the declared parameters before any step.
    pub version: u64,
    /// The bucketing policy's name.
    pub bucketing: String,
    /// The reduction policy's name.
    pub reduction: String,
    /// The buckets in launch order.
    pub buckets: Vec<BucketRecord>,
}

/// One bucket of a [`PlanRecord`].
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct BucketRecord {
    /// The names of its parameters.
    pub parameters: Vec<String>,
    /// The size of their gradients when dense.
    pub bytes: u64,
    /// Their type.
    pub dtype: DType,
    /// Their layout.
    pub layout: Layout,
    /// How it is reduced.
    pub recipe: Recipe,
    /// Whether it only lists parameters that have had no gradient yet. Such buckets come last and have no timings.
    pub tail: bool,
}

/// The timings of one step on every rank.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct StepRecord {
    /// Counts from 0.
    pub step: u64,
    /// The plan that the step ran under.
    pub plan_version: u64,
    /// One entry a rank, in rank order.
    pub ranks: Vec<RankTiming>,
}

/// One rank's part of a step. Times count from the start of that rank's backward.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RankTiming {
    /// The rank.
    pub rank: usize,
    /// When backward's own work was done.
    pub backward_us: u64,
    /// How long the trainer then waited for the last bucket.
    pub exposed_us: u64,
    /// One entry for each bucket of the plan that is not a tail, in the plan's order.
    pub buckets: Vec<BucketTiming>,
}

/// One bucket on one rank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BucketTiming {
    /// When its last gradient was in.
    pub ready_us: u64,
    /// When this rank began to reduce it, which includes waiting for the other ranks.
    pub start_us: u64,
    /// When its result was complete.
    pub end_us: u64,
    /// The bytes that went from this rank to others.
    pub bytes_sent: u64,
}
