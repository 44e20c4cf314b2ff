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
mod plan;
mod planning;
mod reducer;
pub mod sparse;
mod stepping;
mod timekeeper;

pub use bucketline_collectives::{RankObservation, RankObserver, RankState};
pub use bucketline_core::*;
pub use bucketline_telemetry::{Event, Monitor};
pub use checks::{Divergence, Moment, NonFinite, Weights};
pub use error::{Error, Result};
pub use gradient::{Gradient, Gradients, Hook, HookBucket, Reduced, Visitor};
pub use plan::InPlaceBucket;
pub use planning::{Selected, Selection, rehearse};
pub use reducer::{Reducer, Setup, StepOptions};
pub use stepping::{Buffers, Forecast};
