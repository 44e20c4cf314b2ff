//! The crate's one error type.

use bucketline_collectives as collectives;
use bucketline_core::{Error as Verdict, name_ranks};
use bucketline_runtime as runtime;

/// Why a call failed. Match a variant as `Error::Abandoned { .. }`. The text names the cause, and the rank where there
/// is one; its wording may change.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument, a variable or a saved state makes no sense, or does not fit another rank's.
    #[error("{0}")]
    #[non_exhaustive]
    Invalid(String),
    /// The ranks could not meet, or made different calls, or one of them died or stalled. Restart the job.
    #[error("{0}")]
    #[non_exhaustive]
    Group(String),
    /// A policy could not be loaded, gave no valid plan, or failed in a step. Every rank gets this error, and the
    /// reducer can go on.
    #[error("{0}")]
    #[non_exhaustive]
    Policy(String),
    /// Another rank dropped the step unfinished. No buffer has changed, and the reducer can go on with the next step.
    #[error("{0}")]
    #[non_exhaustive]
    Abandoned(String),
}

// These are not `From`, which would make the internal types public.
impl Error {
    pub(crate) fn from_collective(error: collectives::Error) -> Self {
        match error {
            collectives::Error::Invalid(text) => Self::Invalid(text),
            other => Self::Group(other.to_string()),
        }
    }

    pub(crate) fn from_reducer(error: runtime::Error) -> Self {
        match error {
            runtime::Error::Collective(error) => Self::from_collective(error),
            runtime::Error::Verdict(Verdict::PolicyRefused(_) | Verdict::GuestFailed(_)) => {
                Self::Policy(error.to_string())
            }
            runtime::Error::Verdict(Verdict::Abandoned { step, ranks }) => Self::Abandoned(format!(
                "step {step} was dropped unfinished on {}, so the gradients are not reduced; skip it on all ranks",
                name_ranks(&ranks)
            )),
            other => Self::Invalid(other.to_string()),
        }
    }
}
