//! Plans, the state machine of a step, and timings.

mod monitor;
mod parameter;
mod policy;
mod records;

pub use bucketline_kernels::DType;
pub use monitor::{Event, MAX_STEPS_KEPT, Monitor};
pub use parameter::{Device, Layout, Parameter};
pub use policy::{Bucketing, ModelFacts, ParameterFacts, PolicyError};
pub use records::{BucketRecord, BucketTiming, PlanRecord, RankTiming, StepRecord};
