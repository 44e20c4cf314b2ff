//! The crate's one error type.

use bucketline_collectives as collectives;

/// Why a call failed. The text names the cause, and the rank where there is one.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument or a saved state makes no sense.
    #[error("{0}")]
    Invalid(String),
    /// The ranks could not meet, or disagreed, or one of them died or stalled.
    #[error("{0}")]
    Group(String),
}

impl Error {
    pub(crate) fn from_collective(error: collectives::Error) -> Self {
        match error {
            collectives::Error::Invalid(text) => Self::Invalid(text),
            other => Self::Group(other.to_string()),
        }
    }
}
