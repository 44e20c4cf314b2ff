//! The exchange that ends a step's buckets, and the verdict that every rank draws from it.

use bucketline_core::name_ranks;
use serde::{Deserialize, Serialize};

use super::overlap::OrderReport;
use crate::checks::{Samples, Sighting};
use crate::custom::CustomReport;
use crate::planning::PlanNews;
use crate::timekeeper::Reading;
use crate::{Error, InPlaceBucket, Parameter, RankTiming, Result};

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
    /// Parameters, in order, for which it put no new gradient into a bucket that a device has been given.
    pub unused: Vec<usize>,
    pub weight: f64,
    /// With weight 0, the parameters whose gradients it has dropped, together with what those held before.
    pub dropped: Vec<usize>,
    /// How many synchronised forwards it has made since the last step, if it brings a batch.
    pub forwards: Option<u32>,
    pub samples: Samples,
    pub nonfinite: Vec<Sighting>,
    pub order: OrderReport,
    pub timing: RankTiming,
    /// Of earlier steps, from its devices.
    pub readings: Vec<Reading>,
    pub custom: CustomReport,
    pub news: PlanNews,
}

/// For a parameter in a bucket that a device has been given.
pub fn is_used_anywhere(reports: &[Report], parameter: usize) -> bool {
    reports.iter().any(|report| report.unused.binary_search(&parameter).is_err())
}

/// The parameters, in order, that are still to be reduced from the trainer's gradients. They include those
/// that are `misweighted`.
pub fn verdict(
    step: u64,
    reports: &[Report],
    parameters: &[Parameter],
    in_place_on_devices: &[InPlaceBucket],
    misweighted: Vec<usize>,
) -> Result<Vec<usize>> {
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
    let is_overwritten = |parameter: usize| {
        let mut members = in_place_on_devices.iter().flat_map(|bucket| &bucket.members);
        members.any(|&(member, _)| member == parameter) && is_used_anywhere(reports, parameter)
    };
    for (rank, report) in reports.iter().enumerate() {
        if let Some(&parameter) = report.strays.iter().find(|&&parameter| is_overwritten(parameter)) {
            return Err(Error::RedoInPlace { step, parameter: parameters[parameter].name.clone(), rank });
        }
    }
    if misweighted.iter().any(|&parameter| is_overwritten(parameter)) {
        return Err(Error::WeightInPlace { step });
    }
    let mut strays = misweighted;
    strays.extend(reports.iter().flat_map(|report| [&report.strays, &report.again]).flatten());
    strays.sort_unstable();
    strays.dedup();
    Ok(strays)
}
