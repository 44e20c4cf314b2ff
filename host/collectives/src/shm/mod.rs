//! The shared-memory transport.
//!
//! The ranks of a channel share one anonymous file, so nothing outlives the last of them, however it ends. The file
//! starts with the [`Board`], and grows by [`Segment`]s whose offsets are never reused.

mod bell;
mod board;
mod file;
mod handshake;
mod mapping;
mod rendezvous;
mod ring;
mod segment;

pub(crate) use board::{Board, Inbox, SIGNATURE_BYTES, SLOT_BYTES, Slots};
pub(crate) use rendezvous::meet;
pub(crate) use ring::{RingReader, RingWriter, open_rings};
pub use segment::{Backing, Lease, Segment};
pub(crate) use segment::{Loan, PeerSegments};

/// The most ranks that one channel joins.
pub const MAX_RANKS: usize = 1024;
