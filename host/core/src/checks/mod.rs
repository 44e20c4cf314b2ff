//! The verdicts of the checks that ride on the close: equal replicas, finite gradients, and as many forwards on each rank.

mod forwards;
mod nonfinite;
mod replicas;
mod schedule;

pub(crate) use forwards::Forwards;
pub use nonfinite::{NonFinite, NonFiniteGradient};
pub use replicas::{Digest, Divergence, MOST_STEPS_AHEAD, Replicas, Sampled, Samples};
pub use schedule::{Block, Part};
