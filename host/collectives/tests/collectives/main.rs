//! The collectives, with threads as the ranks.

mod faults;
mod hosts;
mod hosts_faults;
mod moving;
mod p2p;
mod reductions;
mod rendezvous;
#[path = "../support/mod.rs"]
mod support;
