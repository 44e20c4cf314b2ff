//! Plans and timings as people and the HTTP API see them.

use bucketline_kernels::DType;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Layout, Recipe, SparseStrategy};

/// A plan, with parameters by name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Plan")]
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
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Bucket")]
pub struct BucketRecord {
    /// The names of its parameters.
    pub parameters: Vec<String>,
    /// The size of their gradients when dense.
    pub bytes: u64,
    /// Their type.
    #[schemars(with = "String")]
    pub dtype: DType,
    /// Their layout.
    pub layout: Layout,
    /// How it is reduced.
    pub recipe: Recipe,
    /// Whether it only lists parameters that have had no gradient yet. Such buckets come last and have no timings.
    pub tail: bool,
}

/// The timings of one step on every rank.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Step")]
pub struct StepRecord {
    /// Counts from 0.
    pub step: u64,
    /// The plan that the step ran under.
    pub plan_version: u64,
    /// The factor that the loss was scaled by, where it is known.
    pub loss_scale: Option<f32>,
    /// One entry a rank, in rank order.
    pub ranks: Vec<RankTiming>,
}

impl StepRecord {
    /// The number of its bucket timings over all ranks, which is what its size depends on.
    pub fn timing_count(&self) -> usize {
        self.ranks.iter().map(|rank| rank.buckets.len()).sum()
    }
}

/// One rank's part of a step. Times count from the start of that rank's backward.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RankTiming {
    /// The rank.
    pub rank: usize,
    /// The time from the start of the last step's backward to the start of this one's; none in the first step.
    pub interval_us: Option<u64>,
    /// When backward's own work was done.
    pub backward_us: u64,
    /// How long the trainer then waited for the last bucket.
    pub exposed_us: u64,
    /// The longest stretch of backward in which no gradient arrived.
    pub longest_gap: Option<Gap>,
    /// Whether this rank's gradients were infinite or NaN.
    pub overflowed: bool,
    /// One entry for each bucket of the plan that is not a tail, in the plan's order.
    pub buckets: Vec<BucketTiming>,
}

/// A stretch of backward between two gradients.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Gap {
    /// The parameter whose gradient ended it.
    pub parameter: String,
    /// Its length.
    pub us: u64,
}

/// One bucket on one rank. The times are in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BucketTiming {
    /// When its first gradient was in.
    pub first_us: u64,
    /// When its last gradient was in.
    pub ready_us: u64,
    /// When this rank began to reduce it, and so to wait for the other ranks.
    pub start_us: u64,
    /// When all ranks had come. This is one instant on all of them, which lines their clocks up.
    pub met_us: u64,
    /// When its result was complete.
    pub end_us: u64,
    /// The bytes that went from this rank to others.
    pub bytes_sent: u64,
    /// The position in the bucket of the parameter whose gradient came last.
    pub last_parameter: Option<u32>,
    /// In a sparse bucket, the rows that some rank touched.
    pub rows: Option<u64>,
    /// In a sparse bucket, how they travelled.
    pub strategy: Option<SparseStrategy>,
    /// Under programs or a custom guest, in every eighth step: the result's distance from the true mean, as a share of
    /// that mean's norm, from a sample.
    pub error: Option<f32>,
}
