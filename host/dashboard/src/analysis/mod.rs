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

pub(crate) use status::Status;
pub(crate) use summary::{SUMMARY_STEPS, Summary};
pub(crate) use tick::Tick;
pub(crate) use trace::Trace;

/// Time is worth a person's notice if it is at least a millisecond and this share of a step.
fn notable_us(share: f64, step_us: f64) -> f64 {
    (share * step_us).max(1000.0)
}
