//! The HTTP API, the live page and the run record.
//!
//! A [`Dashboard`] serves the [`Monitor`](bucketline_telemetry::Monitor)s that it is given from one thread of its own.
//! For each event the training thread only sums up a step and puts a pointer in a ring; it never waits for a client or
//! a disk. Calls to the library and to a model's steering, which may take seconds, each get a thread.

mod address;
mod analysis;
mod answers;
mod archive;
mod bodies;
mod dashboard;
mod error;
mod events;
mod feed;
mod fork;
mod live;
mod metrics;
mod models;
mod page;
mod record;
mod refusal;
mod routes;
mod server;
mod tokens;
mod workers;

pub use dashboard::{Config, Dashboard};
pub use error::StartError;
pub use record::{Record, RecordError, Recorder, recorded_parameters};
