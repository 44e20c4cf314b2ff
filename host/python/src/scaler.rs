//! The loss scaler's rule and vote, for the package's `GradScaler`.

use bucketline::adapter::scaler::{self, Rule};
use pyo3::prelude::*;

#[pyfunction]
pub fn next_scale(
    scale: f32,
    clean_steps: u32,
    overflowed: bool,
    growth_factor: f64,
    backoff_factor: f64,
    growth_interval: f64,
) -> (f32, u32) {
    Rule { growth_factor, backoff_factor, growth_interval: growth_interval as u64 }.next(scale, clean_steps, overflowed)
}

#[pyfunction]
pub fn ballot(ranks: u32, overflowed: bool) -> f64 {
    scaler::ballot(ranks, overflowed)
}

/// Whether any rank overflowed, and how many have not voted.
#[pyfunction]
pub fn count_ballots(ranks: u32, total: f64) -> (bool, u32) {
    scaler::count_ballots(ranks, total).map_or_else(|missing| (false, missing), |overflowed| (overflowed, 0))
}
