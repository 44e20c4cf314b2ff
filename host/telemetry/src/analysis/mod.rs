//! What timings mean, as plain functions. Nothing here does I/O or trusts the numbers, which may come from a file.

mod buckets;
mod findings;
mod ranks;
mod spread;
mod status;
mod summary;
mod tick;
mod trace;
mod words;

pub use status::{RankState, RankStatus, Status};
pub(crate) use summary::SUMMARY_STEPS;
pub use summary::Summary;
pub use tick::Tick;
pub use trace::Trace;
