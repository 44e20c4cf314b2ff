//! What has become of a policy's own reductions in one step, and the verdict on them.

use std::collections::BTreeSet;

use bucketline_collectives::{Call, Channel};
use bucketline_core::plan::Member;
use bucketline_core::{DType, Fallback, LogLine};
use bucketline_kernels::compress::Chain;
use serde::{Deserialize, Serialize};

use crate::memory::Bytes;
use crate::state::State;

/// Sums of squares of such values leave f32's range, which a loss scale that keeps growing must be able to find.
pub const NEAR_OVERFLOW: f32 = 1e16;
const F16_MAX: f32 = 65504.0;

/// What a rank tells the others.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct CustomReport {
    pub fault: Option<String>,
    /// Of all that `combine` has returned.
    pub digest: u64,
    /// A device knows only of its own rank's gradients.
    pub overflowed: bool,
    not_finite: Option<NotFinite>,
    pub log: Vec<LogLine>,
    /// What the programs of the parameters that it is the first sender of have reported.
    pub scalars: Vec<(usize, String, f32)>,
}

/// The first result that is not finite in the gradient's type.
#[derive(Clone, Serialize, Deserialize)]
struct NotFinite {
    parameter: String,
    /// Whether this rank's values are so large that a sound policy may overflow.
    is_explained: bool,
}

#[derive(Default)]
pub struct Progress {
    pub report: CustomReport,
    /// Some rank's guest has failed, and all ranks know.
    pub stopped: bool,
    /// The parameters whose results are the policy's.
    pub taken: BTreeSet<usize>,
    /// The states that the step leaves, if it succeeds.
    pub changed: State,
    /// What each parameter's program has reported, on any rank.
    pub scalars: Vec<(usize, String, f32)>,
}

/// The used members of a bucket, whose gradients are finite on all ranks.
pub struct Work<'a> {
    pub channel: &'a mut Channel,
    pub call: Call<'a>,
    pub dtype: DType,
    pub fallback: Option<Fallback>,
    pub members: Vec<&'a Member>,
    /// Theirs in the bucket.
    pub positions: &'a [usize],
    /// For each, whether this rank's values are so large that a sound policy may overflow.
    pub are_huge: Vec<bool>,
    pub loss_scale: Option<f32>,
    /// For each rank, whether it has a weight.
    pub counts: Vec<bool>,
    pub before: &'a State,
    pub progress: &'a mut Progress,
}

/// The values of `member`, in a bucket of that `dtype`.
pub fn values_of(member: &Member, dtype: DType) -> Chain<Bytes> {
    Chain::stored(Bytes::in_bucket(member.range.clone()), dtype.real(), member.range.len() / dtype.real().size())
}

impl Work<'_> {
    /// The ranks that have a weight.
    pub fn counting(&self) -> Vec<usize> {
        (0..self.counts.len()).filter(|&rank| self.counts[rank]).collect()
    }

    /// The greatest magnitude that a result may have. Beyond f16's range a loss scaler skips the step, but without one
    /// the weights would be ruined.
    pub fn limit(&self) -> f32 {
        if self.dtype.real() == DType::F16 && self.loss_scale.is_none() { F16_MAX } else { f32::MAX }
    }
}

impl CustomReport {
    /// The result of `member` is not finite.
    pub fn note_not_finite(&mut self, member: &Member, is_explained: bool) {
        self.not_finite.get_or_insert_with(|| NotFinite { parameter: member.name.clone(), is_explained });
    }

    /// The first rank on which the policy has failed, and how.
    pub fn first_fault(reports: &[Self]) -> Option<(usize, String)> {
        let failed = reports.iter().enumerate().find_map(|(rank, report)| Some((rank, report.fault.clone()?)));
        let differs = reports.iter().position(|report| report.digest != reports[0].digest);
        let diverged = |rank| (rank, "its combine gave other results than on rank 0".to_owned());
        failed.or(differs.map(diverged)).or_else(|| Self::blame_for_not_finite(reports))
    }

    /// A policy only gets finite values, so any other result is its fault, unless some rank's are about to overflow.
    fn blame_for_not_finite(reports: &[Self]) -> Option<(usize, String)> {
        let mut all = reports.iter().enumerate().filter_map(|(rank, report)| Some((rank, report.not_finite.as_ref()?)));
        let (rank, first) = all.clone().next()?;
        let error = format!("it turned finite gradients of {} into NaN or infinity", first.parameter);
        all.all(|(_, each)| !each.is_explained).then_some((rank, error))
    }
}
