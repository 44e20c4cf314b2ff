//! Safe handles on the CUDA driver.
//!
//! cudarc's own safe layer frees memory that it did not allocate, synchronises new streams and panics without a
//! driver, so these are built on its declarations.

mod context;
mod memory;
mod module;
mod pinned;
mod stream;
mod sys;
mod words;

pub use context::{Context, Function, allow_queries_during_capture, describe_driver, on_out_of_memory};
pub use memory::{DeviceSlice, Memory, Span};
pub use module::THREADS;
pub use pinned::Pinned;
pub use stream::{Event, Stream, StreamId};
pub use words::{Flag, Words};
