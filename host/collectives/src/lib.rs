//! Collectives between the processes of a training job.
//!
//! A [`Channel`] joins ranks, through shared memory within a host and TCP between hosts, and carries one collective at
//! a time. A [`ChannelQueue`] queues collectives for a progress thread, and [`PointToPoint`] carries messages between
//! two ranks beside them.

mod aborts;
mod algorithms;
mod call;
mod channel;
mod chunks;
mod cores;
mod deadline;
mod deadlock;
mod endpoint;
mod error;
mod forks;
mod hosts;
mod interrupt;
mod last_seen;
mod net;
mod observer;
mod one_host;
mod p2p;
mod pending;
mod queue;
mod rendezvous;
mod secret;
mod shm;
mod store;
mod stream;
mod topology;
mod wait;
mod wait_clock;

pub use aborts::UnwarnedDevice;
pub use algorithms::SharedPlan;
pub use call::Call;
pub use channel::Channel;
pub use deadlock::{Threads, set_threads};
pub use error::{Error, Result};
pub use interrupt::{check_interrupt, interruptible};
pub use net::{Carrier, Network};
pub use observer::{RankObservation, RankObserver, RankState};
pub use p2p::{Payload, PointToPoint, Transfer};
pub use pending::Pending;
pub use queue::ChannelQueue;
pub use shm::{Backing, Lease, MAX_RANKS, PeerSlots, SLOT_BYTES, Segment};
pub use store::Store;
pub use stream::{Sink, Source};
pub use topology::Membership;
pub use wait_clock::WaitClock;
