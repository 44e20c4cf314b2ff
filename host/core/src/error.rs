//! Why a step or a swap failed, when the ranks could still hear each other.

use crate::checks::Divergence;
use crate::{FaultRecord, name_ranks};

/// The result of an event.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A verdict that all ranks reach together, so that they can go on with the next step. No result is handed over.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Error {
    /// Backward ended early on those `ranks`.
    #[error(
        "step {step}: backward raised on {}, so the gradients are not reduced; clear them and skip this step on all ranks",
        name_ranks(ranks)
    )]
    Abandoned { step: u64, ranks: Vec<usize> },
    /// A gradient would have to be reduced again, but reducing in place has overwritten the local values.
    #[error(
        "step {step}: the gradient of {parameter} arrived again on rank {rank}, or in another layout, after it had \
         been reduced in place; turn gradient_as_bucket_view off for this model"
    )]
    RedoInPlace { step: u64, parameter: String, rank: usize },
    /// The ranks have begun to give weights, and f16 gradients that were summed in place could not be scaled by them.
    #[error(
        "step {step}: f16 gradients that are views of their buckets cannot take on a weight in the middle of a \
         run; call set_weight from the first step on"
    )]
    WeightInPlace { step: u64 },
    /// The ranks' weights differ by more than rounding.
    #[error("{0}")]
    ReplicasDiffer(Divergence),
    /// The policies that the trainer chose could not be loaded, or gave no valid plan.
    #[error("{}", .0.error)]
    PolicyRefused(FaultRecord),
    /// A custom guest failed whose fallback is to raise.
    #[error("step {}: the policy {} failed on rank {}: {}", .0.step, .0.policy, .0.rank, .0.error)]
    GuestFailed(FaultRecord),
}

/// A call of this rank's trainer that cannot be followed.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum Misuse {
    #[error("policies cannot be set in the middle of a step")]
    PolicyInStep,
    #[error("no step has begun")]
    NoStep,
    #[error("the gradient of {0} no longer has its type and shape")]
    Misfit(String),
    #[error("the model has no device {0}")]
    NoDevice(usize),
    #[error("call finalize_backward() before the next forward")]
    ForwardBeforeFinalizing,
    #[error("call finalize_backward() before the next backward")]
    BackwardBeforeFinalizing,
    #[error("finalize_backward() must follow a synchronised backward, with require_manual_backward_finalization set")]
    NothingToFinalize,
    #[error("the gradients of the last backward have not been reduced yet")]
    NotReduced,
    #[error(
        "two wrapped models in this backward share a parameter, which one would read while the other reduces it in \
         place; turn gradient_as_bucket_view off, or wrap them as one model"
    )]
    SharedInPlace,
}
