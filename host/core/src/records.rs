//! Jobs, plans, timings and incidents as people and the HTTP API see them.

use bucketline_kernels::DType;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Layout, Recipe, SparseStrategy};

/// Where and when a job runs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Job")]
pub struct JobRecord {
    /// When the model was wrapped, since 1970 by rank 0's clock.
    pub started_unix_us: u64,
    /// In the order of their lowest ranks.
    pub hosts: Vec<HostRecord>,
    /// Whether some of the model's parameters are on a CUDA device.
    pub uses_cuda: bool,
}

/// A machine with some of a job's ranks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Host")]
pub struct HostRecord {
    /// Its host name, which another may have too.
    pub name: String,
    /// Its ranks, in order.
    pub ranks: Vec<usize>,
}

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

/// The plan that a swap would give.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Preview {
    /// The plan.
    #[serde(flatten)]
    pub plan: PlanRecord,
    /// One for each dense bucket that is cast or has programs.
    pub losses: Vec<ExpectedLoss>,
}

/// What a lossy bucket should save and lose.
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
pub struct ExpectedLoss {
    /// Its position in the plan.
    pub bucket: usize,
    /// How many bytes fewer a rank would send than in an exact ring all-reduce.
    pub bytes_saved: f64,
    /// The relative error on bell-shaped values; none where it depends too much on the gradient.
    pub error: Option<f64>,
}

/// Something that went wrong with the gradients or the weights.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Incident {
    /// What it was.
    pub kind: IncidentKind,
    /// The step in which it was found.
    pub step: u64,
    /// The first rank that had it; none if only the ranks' sum overflowed.
    pub rank: Option<usize>,
    /// The first parameter that had it.
    pub parameter: String,
}

/// What an [`Incident`] was.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum IncidentKind {
    /// A gradient was infinite or NaN with no loss scaler, and the trainer got the result.
    Nonfinite,
    /// The same, but no rank kept the result.
    NonfiniteDropped,
    /// The ranks' weights differed.
    ReplicasDiffer,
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
    /// When it ended, since 1970 by rank 0's clock; none in an old record.
    pub ended_unix_us: Option<u64>,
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
    /// How long the trainer was held up in bucketline's collectives between the last step and this backward.
    pub wait_before_us: u64,
    /// How many collectives it made meanwhile on another backend, whose waits cannot be timed.
    pub unseen_collectives: u32,
    /// If it made some, how long its thread was idle meanwhile, besides that wait. On CUDA it is not known.
    pub idle_us: Option<u64>,
    /// When backward's own work was done.
    pub backward_us: u64,
    /// How long the trainer then waited for the last bucket.
    pub exposed_us: u64,
    /// The longest stretch of backward in which no gradient arrived.
    pub longest_gap: Option<Gap>,
    /// Up to three more of a millisecond or longer, the longest first.
    pub next_gaps: Vec<Gap>,
    /// Whether this rank's gradients were infinite or NaN.
    pub overflowed: bool,
    /// Whether this rank took part with weight 0.
    pub skipped_batch: bool,
    /// One entry for each bucket of the plan that is not a tail, in the plan's order.
    pub buckets: Vec<BucketTiming>,
    /// In a sharded model, one entry for each of those buckets; else empty.
    pub groups: Vec<GroupTiming>,
}

/// What a sharded model's bucket, which is a group of FSDP's, has besides its reduction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct GroupTiming {
    /// How long the gathers of its parameters took, in forward and backward together.
    pub gather_us: u64,
    /// The bytes that those brought from other ranks.
    pub bytes_gathered: u64,
    /// How many bytes fewer its policy sent between the replicas than an exact ring all-reduce would.
    pub bytes_saved: i64,
}

impl RankTiming {
    /// The norm of this rank's gradients in the buckets that have one, unless they overflowed.
    pub fn gradient_norm(&self) -> Option<f64> {
        let squares = self.buckets.iter().filter_map(|bucket| bucket.norm).map(|norm| f64::from(norm).powi(2));
        squares.reduce(|sum, square| sum + square).map(f64::sqrt).filter(|norm| norm.is_finite() && !self.overflowed)
    }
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
    /// that mean's norm, from a sample. In a bucket that the CPU casts, the same for this rank's rounded gradient.
    pub error: Option<f32>,
    /// The norm of this rank's gradients in it, less any known loss scale, unless it is not finite or was not measured.
    pub norm: Option<f32>,
}
