//! The transport between hosts: TCP, on a thread of its own.
//!
//! Each pair of leaders has a *link* of two connections. One carries the collectives. The other carries heartbeats and
//! is never full, so the kernel at its far end answers even for a process that is frozen, and silence means a cut.
//! Point-to-point messages go straight from rank to rank, on connections that are made when first needed.

mod address;
mod backlog;
mod fork;
mod frame;
mod handshake;
mod link;
mod links;
mod mail;
mod peers;
mod reactor;
mod settings;
mod socket;
mod switchboard;

pub(crate) use address::Listener;
pub(crate) use fork::Uninherited;
pub(crate) use frame::{Frame, Kind, MAX_FRAME_BYTES};
pub(crate) use links::{Links, Receipt};
pub(crate) use mail::Pipe;
pub use settings::{Carrier, Network};
pub(crate) use switchboard::Switchboard;
