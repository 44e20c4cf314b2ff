//! Write a bucketline policy in Rust: implement a trait, and name the type in its macro.
//!
//! | world | trait | macro |
//! |---|---|---|
//! | `bucketing` | [`Bucketing`] | [`export_bucketing!`] |
//! | `reduction` | [`Reduction`] | [`export_reduction!`] |
//! | `custom-reduction` | [`Reduction`] and [`CustomReduction`] | [`export_custom_reduction!`] |
//!
//! A reduction policy that compresses gradients gives [programs](Recipe::programs), which the host runs natively.

#[doc(hidden)]
pub mod bindings;
mod bucketing;
mod config;
mod custom;
#[doc(hidden)]
pub mod export;
mod model;
mod program;
mod reduction;
mod size;

pub use bindings::base::bucketline::policy::log;
pub use bucketing::{Bucketing, Plan};
pub use custom::{Chunk, CustomReduction, Encoding, Span};
pub use model::{Model, Parameter, TimedStep};
pub use program::{Fold, Gathered, Operation, Packed, Program, Rounding, Shape, Start, Step, Summable, Value};
pub use reduction::{Bucket, Fallback, Recipe, Reduction, SparseStrategy, Total};
pub use size::Size;
