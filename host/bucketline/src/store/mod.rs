//! The TCP store through which a Rust job's ranks find each other.
//!
//! It speaks a small part of the protocol of PyTorch's `TCPStore`, so one client serves for both rank 0's server and
//! the one in torchrun's agent.

mod address;
mod client;
mod server;
mod wire;

pub use address::Address;
pub use client::Client;
pub use server::{Server, Table};
