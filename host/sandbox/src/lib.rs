//! Runs policy components under wasmtime, within limits.

mod bindings;
mod builtin;
mod compiled;
mod compiler;
mod config;
mod contract;
mod engine;
mod error;
mod guest_log;
mod guest_thread;
mod identity;
mod imports;
mod instance;
mod limits;
mod policies;
mod sandbox;
mod spelling;
mod uploads;

pub use compiled::Options;
pub use compiler::{compiler_main, is_compiler};
pub use identity::component;
pub use sandbox::Sandbox;
pub use spelling::did_you_mean;
