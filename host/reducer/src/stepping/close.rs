//! The exchange that ends a step's buckets, and the verdict that every rank draws from it.

use bucketline_collectives::name_ranks;
use serde::{Deserialize, Serialize};

use crate::custom::CustomReport;
use crate::planning::PlanNews;
use crate::timekeeper::Reading;
use crate::{Error, Parameter, RankTiming, Result};

/// What one rank says at the close.
#[derive(Default, Serialize, Deserialize)]
pub struct Report {
    /// Its backward did not get to the end.
    pub abandoned: bool,
    /// Its buckets are its gradients, so reducing them overwrote the local values.
    pub in_place: bool,
    /// Parameters with a gradient that no bucket took.
    pub strays: Vec<usize>,
    /// Parameters whose gradient changed after their bucket was launched, unless that holds a copy.
    pub again: Vec<usize>,
    pub timing: RankTiming,
    /// Of earlier steps, from its devices.
    pub readings: Vec<Reading>,
    pub custom: CustomReport,
    pub news: PlanNews,
}

/// The parameters, in order, that are still to be reduced from the trainer's gradients.
pub fn verdict(step: u64, reports: &[Report], parameters: &[Parameter]) -> Result<Vec<usize>> {
    let abandoned: Vec<usize> = (0..reports.len()).filter(|&rank| reports[rank].abandoned).collect();
    if !abandoned.is_empty() {
        return Err(Error::Abandoned { step, ranks: name_ranks(&abandoned) });
    }
    let first_again = reports.iter().enumerate().find_map(|(rank, report)| Some((rank, *report.again.first()?)));
    if let Some((rank, parameter)) = first_again
        && reports.iter().any(|report| report.in_place)
    {
        return Err(Error::RedoInPlace { step, parameter: parameters[parameter].name.clone(), rank });
    }
    let mut strays: Vec<usize> =
        reports.iter().flat_map(|report| [&report.strays, &report.again]).flatten().copied().collect();
    strays.sort_unstable();
    strays.dedup();
    Ok(strays)
}
