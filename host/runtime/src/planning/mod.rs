//! From policies to plans. Rank 0 alone runs the policies, and sends what they answer to the others as data.

mod active;
mod candidate;
mod control;
mod planner;
mod review;
mod running;

pub use candidate::rehearse;
pub use planner::{Planner, from_rank_0};
pub use running::{Selected, Selection};
