//! What timings mean, as plain functions. Nothing here does I/O or trusts the numbers, which may come from a file.

mod buckets;
mod fault;
mod findings;
mod gaps;
mod incidents;
mod norms;
mod ranks;
mod spread;
mod status;
mod summary;
mod tick;
mod trace;
mod words;

pub(crate) use fault::FaultStatus;
pub use incidents::Incidents;
pub use norms::Norms;
pub(crate) use status::{Pause, failure_of};
pub use status::{RankState, RankStatus, Status};
pub use summary::Summary;
pub(crate) use summary::{Run, SUMMARY_STEPS};
pub use tick::Tick;
pub use trace::Trace;
