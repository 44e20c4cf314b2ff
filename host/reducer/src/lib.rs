//! Plans, the state machine of a step, and timings.
//!
//! A step goes through [`Reducer::begin`], one [`Reducer::arrive`] for each gradient, and [`Reducer::finish`]. Every
//! rank makes the same collectives in a step, whatever its backward did: one for each bucket of the plan, then the
//! *close*. What a bucket could not carry is a *stray*, and is reduced after the close in the *tail*.

mod agreement;
mod checks;
mod custom;
mod error;
mod gradient;
mod journal;
mod library;
mod monitor;
mod parameter;
mod plan;
mod planning;
mod policy;
mod recipe;
mod records;
mod reducer;
mod stepping;
mod swaps;
mod timekeeper;

pub use bucketline_collectives::{RankObservation, RankObserver, RankState, SparseStrategy};
pub use bucketline_kernels::DType;
pub use checks::{Divergence, Moment, NonFinite, Weights};
pub use error::{Error, Result};
pub use gradient::{Gradient, Gradients, Hook, HookBucket, Reduced, Visitor};
pub use library::{Component, Library, MAX_COMPONENT_BYTES, PolicyInfo, Refusal, World};
pub use monitor::{Event, Monitor};
pub use parameter::{Device, Layout, Parameter};
pub use plan::InPlaceBucket;
pub use planning::{Selected, Selection, rehearse};
pub use policy::{
    BucketFacts, Bucketing, Chunk, Codec, Encoding, Guest, LogLevel, LogLine, MAX_CHUNK_VALUES, MAX_COMBINED_VALUES,
    ModelFacts, ParameterFacts, PolicyError, Reducing, Span, StepFacts,
};
pub use recipe::{Fallback, Recipe, Total};
pub use records::{BucketRecord, BucketTiming, Gap, PlanRecord, RankTiming, StepRecord};
pub use reducer::{Reducer, Setup, StepOptions};
pub use stepping::{Buffers, Forecast};
pub use swaps::{FaultRecord, LogRecord, PolicyChoice, Steering, SwapRecord, SwapRequest, SwapState};
