//! The shared-memory transport.
//!
//! A channel's ranks on one host share one anonymous file, so nothing outlives the last of them, however it ends. The
//! file starts with the [`SharedHeader`], and grows by [`Segment`]s in ranges that each rank claims for itself.

mod arena;
mod file;
mod file_passing;
mod handshake;
mod header;
mod layout;
mod leases;
mod mapping;
mod ranges;
mod ring;
mod segment;
mod seqlock;
mod slots;
mod snapshot;
mod space;
mod status;
mod wake_signal;

pub(crate) use file::SharedFile;
pub(crate) use file_passing::{FileGrant, FileRequest, FileServer, Passwords};
pub(crate) use header::{SharedHeader, now_ns};
pub use layout::SLOT_BYTES;
pub(crate) use layout::{DEADLOCK_BYTES, SIGNATURE_BYTES, STALL_BYTES, file_len};
pub(crate) use ring::{RingReader, RingWriter, open_rings};
pub use segment::{Backing, Lease, Segment};
pub(crate) use segment::{Loan, PeerSegments, trim};
pub use slots::PeerSlots;
pub(crate) use slots::Slots;
pub(crate) use status::{RankEvent, Report};

/// The most ranks that one channel joins.
pub const MAX_RANKS: usize = 1024;
