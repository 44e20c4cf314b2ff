//! Plans, and the state machines of a step and of a swap. It has no socket, thread, clock or device.
//!
//! A [`StepMachine`] takes events and gives [`Action`]s, which the runtime carries out. Every rank's machine asks for
//! the same collectives in a step, whatever its backward did: one for each bucket of the plan, and then the *close*, in
//! which the ranks exchange [`Report`]s. What no bucket could carry is reduced after that, in the *tail*.

mod agreement;
mod arming;
pub mod checks;
mod error;
mod history;
mod ownership;
mod parameter;
pub mod plan;
mod policy;
pub mod program;
mod ranks;
mod recipe;
mod records;
mod reduction;
pub mod scaler;
mod shares;
pub mod sparse;
mod step;
mod swap;

pub use agreement::{Agreement, BucketHeader, Status};
pub use arming::{OnOutput, Rivals, WrapperId, Wrappers};
pub use bucketline_kernels::DType;
pub use error::{Error, Misuse, Result};
pub use history::{FaultRecord, LogRecord, MAX_SWAPS_KEPT, PolicyChoice, Steering, SwapRecord, SwapRequest, SwapState};
pub use ownership::{GradientUse, Owner};
pub use parameter::{Device, Layout, Parameter};
pub use policy::contract::{
    BucketFacts, Bucketing, Chunk, Codec, Encoding, Guest, LogLevel, LogLine, MAX_CHUNK_VALUES, MAX_COMBINED_VALUES,
    ModelFacts, ParameterFacts, PolicyError, Reducing, Span, StepFacts,
};
pub use policy::library::{Component, Library, MAX_COMPONENT_BYTES, PolicyInfo, Refusal, World};
pub use ranks::name_ranks;
pub use recipe::{Fallback, Recipe, SparseStrategy, Total};
pub use records::{
    BucketRecord, BucketTiming, ExpectedLoss, Gap, GroupTiming, HostRecord, Incident, IncidentKind, JobRecord,
    PlanRecord, Preview, RankTiming, StepRecord,
};
pub use reduction::{DenseSum, Scaling, Sum};
pub use shares::Shares;
pub use step::actions::{Action, AheadResult, Event, GuestFault, HookBucket, Offer, OpenBucket, Put, TailBucket};
pub use step::machine::StepMachine;
pub use step::options::{Forecast, Job, Role, StepOptions};
pub use step::report::Report;
pub use swap::{CodecChange, Draft, PlanRequest, SwapAction, SwapEvent, SwapStatus, Waiting};
