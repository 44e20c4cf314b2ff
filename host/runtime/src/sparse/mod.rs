//! Sparse all-reduce on either device. Each rank coalesces its rows, the ranks agree on shapes and counts, and one of
//! three strategies moves and merges the rows.

mod agreement;
mod backend;
mod coalesced;
mod cpu;
mod device;
mod strategies;
mod windows;

pub use coalesced::{Coalesced, SparseTensor};
pub use cpu::{all_reduce_coo, all_reduce_on_cpu};
pub use device::{DeviceReduction, all_reduce_on_device};
pub use strategies::Travel;
