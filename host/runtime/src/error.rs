//! What can go wrong in a step.

use bucketline_core::Misuse;

/// The result of a reducer's work.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a reducer could not be made, or a step not be finished.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A collective failed.
    #[error(transparent)]
    Collective(#[from] bucketline_collectives::Error),
    /// All ranks have found that the step or the swap cannot go ahead.
    #[error(transparent)]
    Verdict(#[from] bucketline_core::Error),
    /// The ranks' lists of tensors differ.
    #[error(
        "the ranks' models differ: at position {position} of their {what}, rank 0 has {expected} and rank {rank} has {found}"
    )]
    #[allow(missing_docs)]
    ModelsDiffer { what: String, position: usize, rank: usize, expected: String, found: String },
    /// The trainer broke the order of calls, or gave a gradient that does not fit its parameter.
    #[error(transparent)]
    Misuse(#[from] Misuse),
    /// The [`Trainer`](crate::Trainer) itself failed.
    #[error(transparent)]
    Trainer(Box<dyn std::error::Error + Send + Sync>),
}

impl Error {
    /// Whether every rank has come to this error together, so that they can go on with the next step.
    pub(crate) fn is_on_all_ranks(&self) -> bool {
        matches!(self, Self::Collective(bucketline_collectives::Error::Invalid(_)) | Self::Verdict(_))
    }
}
