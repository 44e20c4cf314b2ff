//! The shared-memory transport.
//!
//! The ranks of a channel share one anonymous file, so nothing outlives the last of them, however it ends. The file
//! starts with the [`Board`], and grows by [`Segment`]s in ranges that each rank claims for itself.

mod bell;
mod board;
mod file;
mod handshake;
mod mapping;
mod rendezvous;
mod ring;
mod segment;
mod space;

pub(crate) use board::{Board, Inbox, SIGNATURE_BYTES, SLOT_BYTES, Slots, now_ns};
pub(crate) use rendezvous::meet;
pub(crate) use ring::{RingReader, RingWriter, open_rings};
pub use segment::{Backing, Lease, Segment};
pub(crate) use segment::{Loan, PeerSegments, trim};

/// The most ranks that one channel joins.
pub const MAX_RANKS: usize = 1024;
