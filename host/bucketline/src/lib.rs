//! Gradient reduction for data-parallel training, for gradients in main memory.
//!
//! Each process of a job forms a [`Group`] and builds a [`Reducer`] for its model. In each [`Step`] it reports its
//! gradients as backward makes them, and gets their means over the ranks back in the same buffers. A [`Policy`] decides
//! which gradients travel together and how, and a [`LossScaler`] keeps f16 gradients in range.
//!
//! ```
//! use std::time::Duration;
//!
//! # fn main() -> Result<(), bucketline::Error> {
//! // A job of one. With more ranks, use `Group::from_env`.
//! let group = bucketline::Group::connect("127.0.0.1:0", 0, 1, Duration::from_secs(600))?;
//! let mut reducer = bucketline::Reducer::builder(&group).dense::<f32>("weight", &[2]).build()?;
//!
//! let mut gradient = [0.5_f32, -1.0];
//! let mut step = reducer.step()?;
//! step.dense("weight", &mut gradient)?;
//! step.finish()?;
//! assert_eq!(gradient, [0.5, -1.0]);
//! # Ok(()) }
//! ```
//!
//! A *collective* call must be made by every rank, in the same order. It waits for the others, and fails if one has
//! died or is later than the group's timeout. Warnings go to the `log` crate.

pub mod adapter;
mod compiler;
mod dashboards;
mod element;
mod error;
mod group;
mod launch;
mod loss_scaler;
mod model;
mod policy;
mod reducer;
mod sharded;
mod store;
mod trial;

pub use compiler::isolate_compiler;
pub use element::Element;
pub use error::Error;
pub use group::Group;
pub use loss_scaler::{LossScaler, LossScalerState};
pub use reducer::{Bucket, Plan, Policy, Reducer, ReducerBuilder, Step};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/rust.md")]
struct Manual;
