//! Collectives between the processes of a training job.
//!
//! A [`Channel`] joins ranks, through shared memory within a host and TCP between hosts, and carries one collective at
//! a time. A [`Lane`] queues collectives for a progress thread, and a [`Mailbox`] carries point-to-point messages
//! beside them.

mod algorithms;
mod channel;
mod cores;
mod deadlock;
mod error;
mod forks;
mod hosts;
mod lane;
mod lookout;
mod meeting;
mod net;
mod p2p;
mod patience;
mod pending;
mod secret;
mod shm;
mod sparse;
mod store;
mod stream;
mod topology;
mod wait;
mod whereabouts;

pub use algorithms::SharedPlan;
pub use channel::{Call, Channel, Membership};
pub use deadlock::{Threads, set_threads};
pub use error::{Error, Result, name_ranks};
pub use lane::Lane;
pub use lookout::{Lookout, RankState, Sighting};
pub use net::{Carrier, Network};
pub use p2p::{Mailbox, Payload, Transfer};
pub use patience::{check_interrupt, interruptible};
pub use pending::Pending;
pub use shm::{Backing, Lease, MAX_RANKS, Segment};
pub use sparse::{Census, Coalesced, SparseStrategy, SparseTensor};
pub use store::Store;
