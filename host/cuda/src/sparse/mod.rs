//! The primitives of a sparse all-reduce on the device. Only counts and a few keys reach the host.
//!
//! Rows are summed in the order of their entries and then of the ranks, so the result has the CPU's bits.

mod coalesce;
mod exchange;
mod tensors;

pub use exchange::RowExchange;
pub use tensors::{DeviceCoo, DeviceRows, DeviceTable};
