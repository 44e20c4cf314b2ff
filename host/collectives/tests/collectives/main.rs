//! The collectives, with threads as the ranks.

mod faults;
mod hosts;
mod hosts_faults;
mod mailbox;
mod moving;
mod numbers;
mod reductions;
mod rendezvous;
mod sparse;
mod support;
