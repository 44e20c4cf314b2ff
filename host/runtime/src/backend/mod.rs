//! What a device offers a step: buffers, a few operations on them, and collectives.

mod cpu;
mod cuda;
mod for_policy;
mod interface;
mod pool;

pub use cpu::Cpu;
pub use cuda::Cuda;
pub use for_policy::{Arrivals, ExactSum, PolicyBackend};
pub use interface::*;
