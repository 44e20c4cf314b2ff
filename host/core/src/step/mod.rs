//! One rank's part in a step.

pub mod actions;
mod backward;
mod hooks;
pub mod machine;
pub mod options;
mod overlap;
pub mod report;
mod tail;
mod weights;
