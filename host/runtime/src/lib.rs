//! Carries out what the core's state machines ask for, on a [backend](backend::Backend) for each of a model's devices.
//!
//! A step goes through [`Reducer::begin`], one [`Reducer::arrive`] for each gradient, and [`Reducer::finish`].

mod backend;
mod between_steps;
mod broadcast;
mod bucket;
mod checks;
mod context;
mod custom;
mod error;
mod exchange;
mod executor;
mod gaps;
mod hosts;
mod memory;
mod planning;
mod policy_log;
mod policy_state;
mod programs;
mod reducer;
pub mod sparse;
mod state;
mod step;
mod timings;
mod trainer;

pub use checks::{Moment, Weights};
pub use error::{Error, Result};
pub use hosts::gather_hosts;
pub use planning::{Selected, Selection, rehearse};
pub use policy_state::{SavedState, StateMisfit};
pub use reducer::{Reducer, Setup};
pub use trainer::{Gradient, Reduced, Trainer, Visitor};
