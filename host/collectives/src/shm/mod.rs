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
mod layout;
mod leases;
mod mapping;
mod news;
mod note;
mod ranges;
mod ring;
mod segment;
mod slots;
mod snapshot;
mod space;

pub(crate) use board::{Board, now_ns};
pub(crate) use door::{Admission, Door, Knock, Passwords};
pub(crate) use file::SharedFile;
pub use layout::SLOT_BYTES;
pub(crate) use layout::{DEADLOCK_BYTES, SIGNATURE_BYTES, STALL_BYTES, file_len};
pub(crate) use news::{Fate, Report};
pub(crate) use ring::{RingReader, RingWriter, open_rings};
pub use segment::{Backing, Lease, Segment};
pub(crate) use segment::{Loan, PeerSegments, trim};
pub use slots::Inbox;
pub(crate) use slots::Slots;

/// The most ranks that one channel joins.
pub const MAX_RANKS: usize = 1024;
