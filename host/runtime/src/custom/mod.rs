//! Reduction by a guest: chunk by chunk, each rank encodes, all gather the bytes, and each combines them.

mod chunks;
mod guest;
mod round;
mod state;

pub use guest::{CustomGuest, try_once};
pub use round::{CustomReport, CustomStep};
