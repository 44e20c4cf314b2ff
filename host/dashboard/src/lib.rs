//! The HTTP API and the live page.
//!
//! A [`Dashboard`] serves the [`Monitor`](bucketline_telemetry::Monitor)s that it is given from one thread of its own.
//! For each event the training thread only puts a pointer in a ring; it never waits for a client.
//! Calls to the library and to a model's steering, which may take seconds, each get a thread.

mod address;
mod answers;
mod bodies;
mod dashboard;
mod error;
mod events;
mod feed;
mod metrics;
mod models;
mod page;
mod refusal;
mod routes;
mod run;
mod server;
mod timeouts;
mod tokens;
mod workers;

pub use dashboard::{Config, Dashboard};
pub use error::StartError;
pub use timeouts::ClientTimeouts;
