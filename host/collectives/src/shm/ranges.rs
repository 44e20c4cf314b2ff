//! A set of offsets in the shared file.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// Ranges that neither overlap nor adjoin.
#[derive(Default)]
pub struct Ranges {
    ends_by_start: BTreeMap<u64, u64>,
    lengths_and_starts: BTreeSet<(u64, u64)>,
}

impl Ranges {
    /// In order.
    pub fn iter(&self) -> impl Iterator<Item = Range<u64>> {
        self.ends_by_start.iter().map(|(&start, &end)| start..end)
    }

    /// The one that holds `offset`.
    pub fn around(&self, offset: u64) -> Option<Range<u64>> {
        self.last_before(offset + 1).filter(|range| range.contains(&offset))
    }

    pub fn shortest_of_at_least(&self, len: u64) -> Option<Range<u64>> {
        self.lengths_and_starts.range((len, 0)..).next().map(|&(len, start)| start..start + len)
    }

    pub fn add(&mut self, mut range: Range<u64>) {
        while let Some(other) = self.last_before(range.end + 1).filter(|other| other.end >= range.start) {
            self.delete(&other);
            range = range.start.min(other.start)..range.end.max(other.end);
        }
        self.insert(range);
    }

    pub fn remove(&mut self, range: &Range<u64>) {
        while let Some(other) = self.last_before(range.end).filter(|other| other.end > range.start && !range.is_empty())
        {
            self.delete(&other);
            self.insert(other.start..range.start);
            self.insert(range.end..other.end);
        }
    }

    fn last_before(&self, offset: u64) -> Option<Range<u64>> {
        self.ends_by_start.range(..offset).next_back().map(|(&start, &end)| start..end)
    }

    fn insert(&mut self, range: Range<u64>) {
        if !range.is_empty() {
            self.ends_by_start.insert(range.start, range.end);
            self.lengths_and_starts.insert((range.end - range.start, range.start));
        }
    }

    fn delete(&mut self, range: &Range<u64>) {
        self.ends_by_start.remove(&range.start);
        self.lengths_and_starts.remove(&(range.end - range.start, range.start));
    }
}
