//! Finds ranks that wait for each other on different channels.
//!
//! A process whose threads have all waited for a while posts a [`graph::Stall`] in the shared header of each of its
//! channels: the calls that it waits in, and how far it has come on the channels where it has nothing queued. A stall
//! says "I begin no further call there until one of these ends". That stays true however late it is read, so a cycle of
//! stalls is a deadlock, and no clocks or snapshots need to agree. Whoever finds one posts it on the channels
//! concerned, which ends the waits there and refuses later calls.

mod activity;
mod graph;
mod rendezvous;
mod stalls;
mod threads;
mod watch;

pub(crate) use activity::{Activity, GROUP, has_group_channel};
pub(crate) use rendezvous::RendezvousInProgress;
pub(crate) use stalls::{active_thread_of, posted_on, spread_from};
pub(crate) use threads::mark_progress_thread;
pub use threads::{Threads, set_threads};
pub(crate) use watch::Watch;
