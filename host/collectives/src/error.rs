//! What can go wrong between ranks.

use std::io;

use bucketline_core::name_ranks;
use bucketline_kernels::Unsupported;

/// What errors call the rendezvous of the ranks.
pub(crate) const FORMING: &str = "forming the group";

/// The result of a collective.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a collective failed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The ranks asked for different things. All of them get this error, and the channel stays usable.
    #[error("the ranks disagree: {0}. Every rank must make the same calls in the same order")]
    Mismatch(String),
    /// The arguments make no sense. The channel stays usable.
    #[error("{0}")]
    Invalid(String),
    /// A rank died, left, stalled or gave up. The channel is of no further use.
    #[error("{call}: {cause}")]
    Peer {
        /// What this rank was doing.
        call: String,
        /// Which rank, and what became of it.
        cause: String,
    },
    /// The check given to [`interruptible`](crate::interruptible) asked to stop.
    #[error("interrupted")]
    Interrupted,
    /// The channel was closed on this rank.
    #[error("the group has been shut down")]
    Closed,
    /// An earlier collective was left unfinished, so the ranks are out of step for good.
    #[error("the group is unusable after an earlier failure, so restart the job or make a new group ({0})")]
    Broken(Box<Error>),
    /// The operating system or the store refused.
    #[error("{0}")]
    System(String),
    /// A fault in bucketline itself.
    #[error("internal error in bucketline, please report it: {0}")]
    Internal(String),
}

impl Error {
    /// "rank 0 and rank 2 asked for this, but rank 1 asked for that", from each rank's request.
    pub fn disagreement(requests: &[impl AsRef<str>]) -> Self {
        let mut groups: Vec<(&str, Vec<usize>)> = Vec::new();
        for (rank, request) in requests.iter().map(AsRef::as_ref).enumerate().filter(|(_, text)| !text.is_empty()) {
            match groups.iter_mut().find(|(known, _)| *known == request) {
                Some((_, ranks)) => ranks.push(rank),
                None => groups.push((request, vec![rank])),
            }
        }
        let clause = |(request, ranks): &(&str, Vec<usize>)| format!("{} asked for {request}", name_ranks(ranks));
        Self::Mismatch(groups.iter().take(8).map(clause).collect::<Vec<_>>().join(", but "))
    }
}

/// For `map_err`: says what was being attempted.
pub(crate) fn failed_to<E: Into<io::Error>>(action: &str) -> impl FnOnce(E) -> Error {
    move |cause| Error::System(format!("could not {action}: {}", cause.into()))
}

impl From<Unsupported> for Error {
    fn from(error: Unsupported) -> Self {
        Self::Invalid(error.to_string())
    }
}
