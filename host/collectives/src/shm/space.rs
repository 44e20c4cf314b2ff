//! Which bytes of one rank's part of the shared file are free.
//!
//! Fresh memory costs more than a whole reduction, so a freed segment's is kept until the next trim. Segments are laid
//! end to end, which lets a new plan's buckets take over the old plan's memory whatever their sizes. A trimmed range
//! is used again too, since some kernels cannot take its memory back.

use std::ops::Range;

use super::mapping::PAGE;
use super::ranges::Ranges;

#[derive(Default)]
pub struct Space {
    free: Ranges,
    /// The free bytes that have been in use since the last trim.
    backed: Ranges,
}

impl Space {
    /// Adds a range that has never been used.
    pub fn grow(&mut self, range: Range<u64>) {
        self.free.add(range);
    }

    /// The offset of `len` bytes, if there is room.
    pub fn take(&mut self, len: u64) -> Option<u64> {
        let has_room = |&start: &u64| self.free.around(start).is_some_and(|free| start + len <= free.end);
        let backed = self.backed.iter().map(|range| range.start).find(has_room);
        let start = backed.or_else(|| Some(self.free.shortest_of_at_least(len)?.start))?;
        self.free.remove(&(start..start + len));
        self.backed.remove(&(start..start + len));
        Some(start)
    }

    pub fn free(&mut self, range: Range<u64>) {
        self.free.add(range.clone());
        self.backed.add(range);
    }

    /// Frees `range` ahead of the next trim, and returns the range whose memory is to be given back.
    pub fn free_at_once(&mut self, range: Range<u64>) -> Range<u64> {
        self.free.add(range.clone());
        self.widened(range)
    }

    /// The ranges whose memory is to be given back.
    pub fn trim(&mut self) -> Vec<Range<u64>> {
        std::mem::take(&mut self.backed).iter().map(|range| self.widened(range)).collect()
    }

    /// A page that several small segments share goes with the last of them.
    fn widened(&self, range: Range<u64>) -> Range<u64> {
        let (page, free) = (PAGE as u64, self.free.around(range.start).unwrap_or(range.clone()));
        (range.start / page * page).max(free.start)..range.end.next_multiple_of(page).min(free.end)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn space(range: Range<u64>) -> Space {
        let mut space = Space::default();
        space.grow(range);
        space
    }

    #[test]
    fn a_new_layout_takes_over_the_memory_of_the_old() {
        let mut space = space(1000..2000);
        let old = [10, 20, 30].map(|len| (space.take(len).unwrap(), len));
        [1, 2, 0].into_iter().for_each(|at| space.free(old[at].0..old[at].0 + old[at].1));
        assert_eq!([45, 25, 5].map(|len| space.take(len).unwrap()), [1000, 1045, 1070]);
        assert_eq!(space.trim(), []);
    }

    #[test]
    fn a_trimmed_range_is_used_before_a_new_one() {
        let mut space = space(0..1000);
        assert_eq!([100, 100, 100].map(|len| space.take(len).unwrap()), [0, 100, 200]);
        space.free(0..100);
        space.trim();
        space.free_at_once(100..200);
        assert_eq!(space.take(150), Some(0));
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn no_byte_is_lost_or_given_out_twice_or_trimmed_while_in_use(moves in prop::collection::vec((0..6_u8, 1..12_u64), 1..60)) {
            const LEN: u64 = 100 * PAGE as u64;
            let (mut space, mut live) = (space(0..LEN), Vec::<Range<u64>>::new());
            for (action, number) in moves {
                let len = number * PAGE as u64 / 8;
                let (mut touched, mut taken) = (Vec::new(), None);
                match action {
                    0 => touched = space.trim(),
                    1 if !live.is_empty() => space.free(live.swap_remove(number as usize % live.len())),
                    2 if !live.is_empty() => touched.push(space.free_at_once(live.swap_remove(number as usize % live.len()))),
                    _ => taken = space.take(len).map(|offset| offset..offset + len),
                }
                for range in touched.iter().chain(&taken) {
                    prop_assert!(range.end <= LEN && live.iter().all(|used| used.end <= range.start || range.end <= used.start));
                }
                live.extend(taken);
            }
            live.into_iter().for_each(|range| space.free(range));
            prop_assert_eq!(space.take(LEN), Some(0));
        }
    }
}
