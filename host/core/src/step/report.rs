//! What the ranks say at the close, and which parameters that leaves for the tail.

use serde::{Deserialize, Serialize};

use super::overlap::OrderReport;
use crate::plan::InPlaceBucket;
use crate::{Error, Parameter, Result, SwapStatus, Waiting};

/// What one rank says at the close.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// Its backward did not get to the end.
    pub(super) abandoned: bool,
    /// Its buckets are its gradients, so reducing them overwrote the local values.
    pub(super) in_place: bool,
    /// Parameters with a gradient that no bucket took.
    pub(super) left_out: Vec<usize>,
    /// Parameters whose gradient changed after their bucket was launched, unless that holds a copy.
    pub(super) again: Vec<usize>,
    /// Parameters, in order, for which it put no new gradient into a bucket that was launched ahead.
    pub(super) unused: Vec<usize>,
    /// Buckets in which a gradient changed after the hook had got them.
    pub(super) stale_for_hook: Vec<usize>,
    pub(super) weight: f64,
    /// With weight 0, the parameters whose gradients it has dropped, together with what those held before.
    pub(super) dropped: Vec<usize>,
    /// How many synchronised forwards it has made since the last step, if it brings a batch.
    pub(super) forwards: Option<u32>,
    pub(super) order: OrderReport,
    /// The runtime fills this in, since it depends on other threads.
    pub swaps: SwapStatus,
}

/// For a parameter in a bucket that was launched ahead.
pub fn is_used_anywhere(reports: &[Report], parameter: usize) -> bool {
    reports.iter().any(|report| report.unused.binary_search(&parameter).is_err())
}

/// What rank 0 has waiting, once no rank is still compiling.
pub fn waiting(reports: &[Report]) -> Option<Waiting> {
    reports.first()?.swaps.waiting.clone().filter(|_| !reports.iter().any(|report| report.swaps.is_compiling))
}

/// The parameters that are still to be reduced from the trainer's gradients. They include those that are `misweighted`.
pub fn leftovers(
    step: u64,
    reports: &[Report],
    parameters: &[Parameter],
    in_place_on_devices: &[InPlaceBucket],
    misweighted: Vec<usize>,
) -> Result<Vec<usize>> {
    let is_overwritten = |&parameter: &usize| {
        let mut members = in_place_on_devices.iter().flat_map(|bucket| &bucket.members);
        members.any(|&(member, _)| member == parameter) && is_used_anywhere(reports, parameter)
    };
    let is_in_place = reports.iter().any(|report| report.in_place);
    for (rank, report) in reports.iter().enumerate() {
        let again = report.again.first().filter(|_| is_in_place);
        if let Some(&parameter) = again.or_else(|| report.left_out.iter().find(|at| is_overwritten(at))) {
            return Err(Error::RedoInPlace { step, parameter: parameters[parameter].name.clone(), rank });
        }
    }
    if misweighted.iter().any(is_overwritten) {
        return Err(Error::WeightInPlace { step });
    }
    let of_ranks = reports.iter().flat_map(|report| [&report.left_out, &report.again]).flatten();
    Ok(of_ranks.copied().chain(misweighted).collect())
}
