//! Timings, run records and their analysis.

mod monitor;

pub use monitor::{Event, Monitor};
