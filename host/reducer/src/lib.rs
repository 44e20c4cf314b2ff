//! Plans, the state machine of a step, and timings.
//!
//! A step goes through [`Reducer::begin`], one [`Reducer::arrive`] for each gradient, and [`Reducer::finish`]. Every
//! rank makes the same collectives in a step, whatever its backward did: one for each bucket of the plan, then the
//! *close*. What a bucket could not carry is a *stray*, and is reduced after the close in the *tail*.

mod agreement;
mod bucket;
mod close;
mod error;
mod gradient;
mod monitor;
mod parameter;
mod plan;
mod planner;
mod policy;
mod pool;
mod records;
mod reducer;
mod step;
mod tail;

pub use bucketline_kernels::DType;
pub use error::{Error, Result};
pub use gradient::{Gradient, Gradients, Hook, HookBucket, Reduced, Visitor};
pub use monitor::{Event, MAX_STEPS_KEPT, Monitor};
pub use parameter::{Device, Layout, Parameter};
pub use policy::{Bucketing, ModelFacts, ParameterFacts, PolicyError};
pub use records::{BucketRecord, BucketTiming, PlanRecord, RankTiming, StepRecord};
pub use reducer::{Buffers, Reducer};
