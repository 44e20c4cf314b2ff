//! What can go wrong in a step.

/// The result of a reducer's work.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a reducer could not be made, or a step not be finished.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A collective failed.
    #[error(transparent)]
    Collective(#[from] bucketline_collectives::Error),
    /// The ranks' models differ.
    #[error("the ranks' models differ: {0}")]
    ModelsDiffer(String),
    /// A policy could not be loaded or gave no valid plan, or a custom guest failed whose fallback is to raise.
    #[error("{0}")]
    Policy(String),
    /// Another rank's backward ended early. No result is handed over, and the next step can go ahead.
    #[error(
        "step {step}: backward raised on {ranks}, so the gradients are not reduced; clear them and skip this step on all ranks"
    )]
    Abandoned {
        /// The step.
        step: u64,
        /// The ranks, in words.
        ranks: String,
    },
    /// A gradient would have to be reduced again, but reducing in place has overwritten the local values.
    #[error(
        "step {step}: the gradient of {parameter} arrived again on rank {rank}, or in another layout, after it had \
         been reduced in place; turn gradient_as_bucket_view off for this model"
    )]
    RedoInPlace {
        /// The step.
        step: u64,
        /// The parameter's name.
        parameter: String,
        /// Where it arrived again.
        rank: usize,
    },
    /// The ranks have begun to give weights, and f16 gradients that were summed in place could not be scaled by them.
    #[error(
        "step {step}: f16 gradients that are views of their buckets cannot take on a weight in the middle of a \
         run; call set_weight from the first step on"
    )]
    WeightInPlace {
        /// The step.
        step: u64,
    },
    /// The ranks' weights differ by more than rounding. No result is handed over.
    #[error("{0}")]
    ReplicasDiffer(crate::Divergence),
    /// The trainer broke the order of calls, or gave a gradient that does not fit its parameter.
    #[error("{0}")]
    Misuse(String),
    /// The trainer's own [`Gradients`](crate::Gradients) or [`Hook`](crate::Hook) failed.
    #[error(transparent)]
    Trainer(Box<dyn std::error::Error + Send + Sync>),
}

impl Error {
    /// Whether every rank has come to this error together, so that they can go on with the next step.
    pub fn leaves_ranks_in_step(&self) -> bool {
        use bucketline_collectives::Error::Invalid;
        matches!(
            self,
            Self::Collective(Invalid(_))
                | Self::Policy(_)
                | Self::Abandoned { .. }
                | Self::RedoInPlace { .. }
                | Self::WeightInPlace { .. }
                | Self::ReplicasDiffer(_)
        )
    }
}
