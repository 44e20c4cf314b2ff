//! Why a dashboard did not start.

use std::io;

/// Why a dashboard did not start. No message repeats a token.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    /// The address is malformed, unknown or not this host's.
    #[error(
        "the dashboard cannot listen on {address:?}: {cause}; give this host's \"host:port\", such as 127.0.0.1:7070"
    )]
    Address {
        /// The address as it was given.
        address: String,
        /// What the system said.
        cause: io::Error,
    },
    /// A token is the empty string.
    #[error("the dashboard's {which} is empty; give it a value or leave it unset")]
    EmptyToken {
        /// "token" or "view token".
        which: &'static str,
    },
    /// A token would not survive the `Authorization` header.
    #[error("the dashboard's {which} cannot go in an HTTP header; use printable ASCII with no space at either end")]
    UnsendableToken {
        /// "token" or "view token".
        which: &'static str,
    },
    /// The view token is the full one, so it would not be limited to reading.
    #[error("the dashboard's view token equals its token, so it could do more than read; give it another value")]
    SameTokens,
    /// The system refused a thread, a file descriptor or random bytes.
    #[error("the dashboard cannot start: {0}")]
    System(#[from] io::Error),
}
