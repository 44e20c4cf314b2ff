//! Plans, and the rules of a step. It has no socket, thread, clock or device.

mod history;
mod parameter;
mod policy;
mod ranks;
mod recipe;
mod records;
pub mod sparse;

pub use bucketline_kernels::DType;
pub use history::{FaultRecord, LogRecord, MAX_SWAPS_KEPT, PolicyChoice, Steering, SwapRecord, SwapRequest, SwapState};
pub use parameter::{Device, Layout, Parameter};
pub use policy::contract::{
    BucketFacts, Bucketing, Chunk, Codec, Encoding, Guest, LogLevel, LogLine, MAX_CHUNK_VALUES, MAX_COMBINED_VALUES,
    ModelFacts, ParameterFacts, PolicyError, Reducing, Span, StepFacts,
};
pub use policy::library::{Component, Library, MAX_COMPONENT_BYTES, PolicyInfo, Refusal, World};
pub use ranks::name_ranks;
pub use recipe::{Fallback, Recipe, SparseStrategy, Total};
pub use records::{BucketRecord, BucketTiming, Gap, PlanRecord, RankTiming, StepRecord};
