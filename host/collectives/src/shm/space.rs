//! One rank's part of the shared file.
//!
//! Fresh memory costs more than a whole reduction, so a freed segment's is kept until the next trim. Segments are laid
//! end to end, which lets a new plan's buckets take over the old plan's memory whatever their sizes.

use std::ops::Range;

/// How much of the file is claimed at once. Only what is used takes memory.
const CLAIM_BYTES: u64 = 1 << 30;

#[derive(Default)]
pub struct Space {
    /// Claimed, and never used.
    unused: Range<u64>,
    /// Freed, and still backed by memory. In order, and never adjacent.
    freed: Vec<Range<u64>>,
}

impl Space {
    /// The offset of `len` bytes. `claim` gives that of a new range of the file.
    pub fn take(&mut self, len: u64, claim: impl FnOnce(u64) -> u64) -> u64 {
        let unused = &mut self.unused;
        let limit = |freed: &Range<u64>| if freed.end == unused.start { unused.end } else { freed.end };
        if let Some(freed) = self.freed.iter_mut().find(|freed| freed.start + len <= limit(freed)) {
            let (offset, end) = (freed.start, freed.start + len);
            if end > freed.end {
                unused.start = end;
            }
            freed.start = end.min(freed.end);
            self.freed.retain(|freed| !freed.is_empty());
            return offset;
        }
        if unused.start + len > unused.end {
            let start = claim(len.max(CLAIM_BYTES));
            *unused = start..start + len.max(CLAIM_BYTES);
        }
        unused.start += len;
        unused.start - len
    }

    pub fn free(&mut self, range: Range<u64>) {
        self.freed.insert(self.freed.partition_point(|other| other.start < range.start), range);
        self.freed.dedup_by(|next, before| {
            let adjoins = before.end == next.start;
            if adjoins {
                before.end = next.end;
            }
            adjoins
        });
    }

    /// Forgets the freed ranges, and returns them.
    pub fn trim(&mut self) -> Vec<Range<u64>> {
        std::mem::take(&mut self.freed)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    #[test]
    fn a_new_layout_takes_over_the_memory_of_the_old() {
        let mut space = Space::default();
        let old = [10, 20, 30].map(|len| (space.take(len, |_| 1000), len));
        [1, 2, 0].into_iter().for_each(|at| space.free(old[at].0..old[at].0 + old[at].1));
        assert_eq!([45, 25, 5].map(|len| space.take(len, |_| unreachable!())), [1000, 1045, 1070]);
        assert_eq!(space.trim(), []);
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn no_byte_is_given_out_twice_or_trimmed_while_in_use(moves in prop::collection::vec((0..5_u8, 1..12_u64), 1..60)) {
            let (mut space, mut live, mut file_len) = (Space::default(), Vec::<Range<u64>>::new(), 0);
            for (action, number) in moves {
                let len = number * CLAIM_BYTES / 8;
                let ranges = match action {
                    0 => space.trim(),
                    1 | 2 if !live.is_empty() => {
                        space.free(live.swap_remove(number as usize % live.len()));
                        continue;
                    }
                    _ => {
                        let offset = space.take(len, |claimed| {
                            file_len += claimed;
                            file_len - claimed
                        });
                        std::iter::once(offset..offset + len).collect()
                    }
                };
                for range in &ranges {
                    prop_assert!(range.end <= file_len && live.iter().all(|used| used.end <= range.start || range.end <= used.start));
                }
                live.extend(ranges.into_iter().filter(|_| action != 0));
            }
        }
    }
}
