//! The collectives, with threads as the ranks.

mod faults;
mod hosts;
mod hosts_faults;
mod mailbox;
mod moving;
mod reductions;
mod rendezvous;
#[path = "../support/mod.rs"]
mod support;
