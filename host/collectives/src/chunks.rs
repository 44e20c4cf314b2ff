//! How tensors are cut to fit the slots.
//!
//! A *chunk* is as much of a tensor as one round carries, which is one slot. Where each rank gets different bytes,
//! a slot is cut into one *piece* a rank.

use std::ops::Range;

use crate::shm::SLOT_BYTES;

/// Cuts fall on multiples of this, which is a cache line and a whole number of elements of any type.
pub const GRAIN: usize = 64;

/// The length of a piece among `ranks`.
pub fn piece_bytes(ranks: usize) -> usize {
    SLOT_BYTES / ranks / GRAIN * GRAIN
}

/// `0..len` in steps of `step`. There is always one, as even an empty collective has a round to check its signature.
pub fn chunks(len: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len.max(1)).step_by(step).map(move |start| start..len.min(start + step))
}

/// The greatest `length` from any of `ranks` to any.
pub fn longest_pair(ranks: usize, length: &dyn Fn(usize, usize) -> usize) -> usize {
    (0..ranks * ranks).map(|pair| length(pair / ranks, pair % ranks)).max().unwrap_or(0)
}

/// The part of `whole` that `rank` of `ranks` is responsible for.
pub fn share(whole: &Range<usize>, rank: usize, ranks: usize) -> Range<usize> {
    let each = whole.len().div_ceil(ranks).next_multiple_of(GRAIN);
    let [start, end] = [rank, rank + 1].map(|cut| whole.end.min(whole.start + cut * each));
    start..end
}
