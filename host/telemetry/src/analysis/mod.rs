//! What timings mean, as plain functions. Nothing here does I/O or trusts the numbers, which may come from a file.

mod buckets;
mod fault;
mod findings;
mod gaps;
mod ranks;
mod spread;
mod status;
mod summary;
mod tick;
mod trace;
mod words;

pub(crate) use fault::FaultStatus;
pub(crate) use status::{Pause, failure_of};
pub use status::{RankState, RankStatus, Status};
pub(crate) use summary::SUMMARY_STEPS;
pub use summary::Summary;
pub use tick::Tick;
pub use trace::Trace;
