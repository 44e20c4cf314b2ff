//! The reducer's side of the contract with policies.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::program::Instruction;
use crate::{Parameter, Recipe};

/// A parameter that a policy must place, with what the steps so far showed about it.
#[derive(Clone, Debug)]
pub struct ParameterFacts {
    /// The parameter.
    pub parameter: Parameter,
    /// When its gradient was complete, from the start of backward; unknown before the first step.
    pub arrival_us: Option<u64>,
    /// The share of the ranks' recent backward passes that gave it a gradient; known when there are timed steps.
    pub usage: Option<f32>,
    /// The bucket that held it in the timed steps, if there are any.
    pub bucket: Option<usize>,
    /// The recent mean of each scalar that its program reports, if there are timed steps.
    pub reported: Vec<(String, f32)>,
}

/// One step over all ranks. Times count from when the last of them began backward.
#[derive(Clone, Debug, PartialEq)]
pub struct StepFacts {
    /// When the last rank had done backward's own work.
    pub backward_us: u64,
    /// How long the ranks then still waited for reduction.
    pub exposed_us: u64,
    /// In launch order.
    pub buckets: Vec<BucketFacts>,
}

/// One bucket in one step.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct BucketFacts {
    /// When every rank had its last gradient.
    pub ready_us: u64,
    /// How long reducing it took once all ranks had come.
    pub transfer_us: u64,
    /// The most bytes that one rank sent for it.
    pub bytes_sent: u64,
}

/// Everything that a policy is told.
#[derive(Clone, Debug)]
pub struct ModelFacts {
    /// The parameters to place, in the order in which their gradients arrive.
    pub parameters: Vec<ParameterFacts>,
    /// The number of ranks.
    pub ranks: usize,
    /// The number of hosts that they run on.
    pub hosts: usize,
    /// The latest steps since the last call, oldest first, in a call that the policy asked for.
    pub timed_steps: Vec<StepFacts>,
}

/// Why a call to a policy failed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum PolicyError {
    /// The policy answered with an error of its own.
    #[error("it refused: {0}")]
    Refused(String),
    /// The policy trapped or ran into a limit. The text ends with the guest's backtrace.
    #[error("it faulted: {0}")]
    Fault(String),
}

/// How much a [`LogLine`] matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum LogLevel {
    Debug,
    Info,
    Warn,
    Error,
}

/// A line from a guest's log, stdout or stderr.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LogLine {
    /// How much it matters.
    pub level: LogLevel,
    /// The guest's own text.
    pub text: String,
}

/// A running policy.
pub trait Guest: Send {
    /// The lines that it has written since the last call, of which it keeps a bounded number.
    fn take_log(&mut self) -> Vec<LogLine>;

    /// The steps after which its last buckets or recipes asked for another call, with timings.
    fn again_after(&self) -> Option<u32> {
        None
    }
}

/// Decides which parameters share a bucket, and the order of the buckets. Runs on rank 0 alone.
pub trait Bucketing: Guest {
    /// The buckets in launch order, each as positions in `model.parameters`. The reducer validates them.
    fn plan(&mut self, model: &ModelFacts) -> Result<Vec<Vec<usize>>, PolicyError>;
}

/// Decides how each bucket is reduced. Runs on rank 0 alone.
pub trait Reducing: Guest {
    /// One recipe for each of `buckets`, which are valid and hold positions in `model.parameters`.
    fn recipes(&mut self, model: &ModelFacts, buckets: &[Vec<usize>]) -> Result<Vec<Recipe>, PolicyError>;

    /// The programs that came with the last recipes, each for a position in `model.parameters`.
    fn take_programs(&mut self) -> Vec<(usize, Vec<Instruction>)> {
        Vec::new()
    }
}

/// A run of one parameter's values. A complex number counts as two values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span<'a> {
    /// The parameter's name.
    pub parameter: &'a str,
    /// Where the run starts in the parameter.
    pub offset: usize,
    /// The number of values.
    pub len: usize,
}

/// The most values in a [`Chunk`].
pub const MAX_CHUNK_VALUES: usize = 1 << 18;
/// The most values in a [`Chunk`] times the number of ranks, which bounds what `combine` holds at once.
pub const MAX_COMBINED_VALUES: usize = 1 << 22;

/// The part of a bucket that a custom guest gets at once. It is the same on every rank.
#[derive(Clone, Copy, Debug)]
pub struct Chunk<'a> {
    /// The step.
    pub step: u64,
    /// What its values are, in order.
    pub spans: &'a [Span<'a>],
    /// The number of values, at least 1.
    pub len: usize,
}

impl Chunk<'_> {
    /// The longest that `encode`'s answer may be.
    pub fn max_encoded_bytes(&self) -> usize {
        16 * self.len + 4096
    }
}

/// What only `encode` is told.
pub struct Encoding<'a> {
    /// This rank.
    pub rank: usize,
    /// This rank's gradient, all finite.
    pub values: &'a [f32],
    /// The factor that the gradient has been scaled by, where it is known.
    pub loss_scale: Option<f32>,
    /// One number for each value, which the guest may keep from step to step; zeros at first. The reducer keeps it by
    /// parameter, and commits a change only if the step succeeds.
    pub state: &'a mut [f32],
}

/// A custom reduction. Runs on every rank, on the progress thread or the trainer's.
pub trait Codec: Guest {
    /// Turns this rank's part of `chunk` into at most [`Chunk::max_encoded_bytes`].
    fn encode(&mut self, chunk: Chunk<'_>, encoding: Encoding<'_>) -> Result<Vec<u8>, PolicyError>;

    /// Fills `result` from each rank's bytes, in an instance that sees nothing but its arguments.
    fn combine(&mut self, chunk: Chunk<'_>, parts: &[&[u8]], result: &mut [f32]) -> Result<(), PolicyError>;
}
