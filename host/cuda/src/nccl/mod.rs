//! NCCL: its library, its communicators, and its calls on spans.

mod calls;
mod communicator;
mod library;
pub mod spare;

pub use calls::{Arithmetic, Calls};
pub use communicator::{Communicator, Identity};
pub use library::{unique_id, version};
