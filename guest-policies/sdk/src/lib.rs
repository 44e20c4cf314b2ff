//! Write a bucketline policy in Rust: implement [`Bucketing`], and name the type in [`export_bucketing!`].

#[doc(hidden)]
pub mod bindings;
mod bucketing;
mod config;
#[doc(hidden)]
pub mod export;
mod model;
mod size;

pub use bindings::bucketline::policy::log;
pub use bucketing::{Bucketing, Plan};
pub use model::{Model, Parameter};
pub use size::Size;
