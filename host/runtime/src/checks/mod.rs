//! Gets from the devices what the core's checks judge.

mod nonfinite;
mod sampler;
mod sketches;

pub use nonfinite::NonFiniteWatch;
pub use sampler::{Moment, Sampler};
pub use sketches::Weights;
