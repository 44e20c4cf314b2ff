//! Checks that ride on the close: equal replicas, finite gradients, and as many forwards on each rank.

mod forwards;
mod nonfinite;
mod replicas;
mod sample;
mod schedule;

pub use forwards::Forwards;
pub use nonfinite::{NonFinite, NonFiniteWatch, Sighting};
pub use replicas::{Divergence, Replicas, Samples};
pub use sample::{Moment, Weights};
