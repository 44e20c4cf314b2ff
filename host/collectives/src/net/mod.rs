//! The transport between hosts: TCP, on a thread of its own.
//!
//! Each pair of leaders has a *link* of two connections. One carries the collectives. The other carries heartbeats and
//! is never full, so the kernel at its far end answers even for a process that is frozen, and silence means a cut.
//! Point-to-point messages go straight from rank to rank, on connections that are made when first needed.

mod address;
mod backlog;
mod connector;
mod fork;
mod frame;
mod handshake;
mod link;
mod links;
mod peers;
mod pipe;
mod reactor;
mod settings;
mod socket;

pub(crate) use address::Listener;
pub(crate) use connector::Connector;
pub(crate) use fork::Uninherited;
pub(crate) use frame::{Frame, Kind, MAX_FRAME_BYTES};
pub(crate) use links::{Links, SendTracker};
pub(crate) use pipe::Pipe;
pub use settings::{Carrier, Network};
