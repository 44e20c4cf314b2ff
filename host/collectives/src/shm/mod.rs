//! The shared-memory transport.
//!
//! A channel's ranks on one host share one anonymous file, so nothing outlives the last of them, however it ends. The file
//! starts with the [`Board`], and grows by [`Segment`]s in ranges that each rank claims for itself.

mod arena;
mod bell;
mod board;
mod door;
mod file;
mod handshake;
mod leases;
mod mapping;
mod news;
mod note;
mod ranges;
mod ring;
mod segment;
mod snapshot;
mod space;

pub(crate) use board::{Board, SIGNATURE_BYTES, Slots, now_ns};
pub use board::{Inbox, SLOT_BYTES};
pub(crate) use door::{Admission, Door, Knock, Passwords};
pub(crate) use file::SharedFile;
pub(crate) use news::{DEADLOCK_BYTES, Fate, Report, STALL_BYTES};
pub(crate) use ring::{RingReader, RingWriter, open_rings};
pub use segment::{Backing, Lease, Segment};
pub(crate) use segment::{Loan, PeerSegments, trim};

/// The most ranks that one channel joins.
pub const MAX_RANKS: usize = 1024;
