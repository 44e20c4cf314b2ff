//! The dense collectives.
//!
//! A *chunk* is as much of a tensor as one round carries, which is one slot. Where each rank gets different bytes,
//! a slot is cut into one *piece* a rank. Reductions combine the ranks in order, whatever an element's offset.
//! The algorithms here are those for one host; among several, each collective goes on in [`crate::hosts`].

mod all_gather;
mod all_reduce;
mod all_reduce_shared;
mod all_to_all;
mod broadcast;
mod messages;
mod on_host;
mod reduce;

use std::ops::Range;

pub use all_reduce_shared::SharedPlan;

use crate::shm::SLOT_BYTES;
use crate::{Channel, Error, Result};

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

/// The part of `whole` that `rank` of `ranks` is responsible for.
fn share(whole: &Range<usize>, rank: usize, ranks: usize) -> Range<usize> {
    let each = whole.len().div_ceil(ranks).next_multiple_of(GRAIN);
    let [start, end] = [rank, rank + 1].map(|cut| whole.end.min(whole.start + cut * each));
    start..end
}

impl Channel {
    fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        let own = self.rank();
        (0..self.size()).filter(move |&rank| rank != own)
    }

    fn check_root(&self, root: usize) -> Result<()> {
        let size = self.size();
        if root < size { Ok(()) } else { Err(Error::Invalid(format!("there is no rank {root} in a group of {size}"))) }
    }

    fn check_one_each(&self, what: &str, count: usize) -> Result<()> {
        let size = self.size();
        let wrong = || Error::Invalid(format!("a group of {size} needs one {what} for each rank, not {count}"));
        if count == size { Ok(()) } else { Err(wrong()) }
    }

    pub(crate) fn count_sent_to_all(&mut self, bytes: usize) {
        self.bytes_sent += (bytes * (self.size() - 1)) as u64;
    }
}
