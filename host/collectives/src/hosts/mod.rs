//! The collectives between hosts, in two levels: rounds of slots within a host, and frames between the leaders.
//!
//! A stage begins with an [`opening`], in which all ranks compare their signatures. Tensors then follow in *ticks*.
//! What a leader sends in one tick is taken some ticks later, so the links stay full while the ranks copy and sum.

mod moving;
mod opening;
mod reducing;
mod waiting;

pub(crate) use moving::Route;
pub(crate) use reducing::Tensors;

/// Up to this many bytes from all ranks together go in the opening itself, which saves crossing the network again.
const OPENING_BYTES: usize = 64 << 10;
