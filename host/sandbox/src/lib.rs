//! Runs policy components under wasmtime, within limits.

mod bindings;
mod bucketing;
mod builtin;
mod compile;
mod error;
mod guest_log;
mod guest_thread;
mod imports;
mod instance;
mod limits;

pub use bucketing::BucketingPolicy;
pub use builtin::{builtin, builtin_names};
pub use error::LoadError;
pub use limits::MAX_COMPONENT_BYTES;
