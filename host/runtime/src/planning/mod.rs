//! From policies to plans. Rank 0 alone runs the policies, and sends what they answer to the others as data.

mod blueprint;
mod candidate;
mod control;
mod knowledge;
mod lead;
mod planner;
mod recent;
mod review;
mod running;
mod validate;

pub use candidate::rehearse;
pub use knowledge::Arrival;
pub use planner::{PlanNews, Planner};
pub use running::{Selected, Selection};
