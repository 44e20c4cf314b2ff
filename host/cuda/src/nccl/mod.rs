//! NCCL, through a communicator on which no call blocks.

mod calls;
mod communicator;
mod library;

pub use calls::{Arithmetic, Calls};
pub use communicator::Communicator;
pub use library::{unique_id, version};
