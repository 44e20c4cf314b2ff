//! What is left of a dropped segment while leases on it live.
//!
//! A user who keeps one small gradient from every step would otherwise keep a whole bucket from every step.

use std::ops::Range;
use std::sync::Weak;

use super::mapping::PAGE;
use super::segment::Memory;

pub struct Remnant {
    memory: Weak<Memory>,
    leased: Vec<Weak<Range<usize>>>,
    /// How many leases there were when it last shrank.
    leases: Option<usize>,
}

impl Remnant {
    pub(super) fn new(memory: Weak<Memory>, leased: Vec<Weak<Range<usize>>>) -> Self {
        Self { memory, leased, leases: None }
    }

    /// Gives back the memory that no lease covers, and says whether anything is left.
    pub(super) fn shrink(&mut self) -> bool {
        let leases = self.memory.strong_count();
        if self.leases.replace(leases) == Some(leases) {
            return true;
        }
        let Some(memory) = self.memory.upgrade() else { return false };
        self.leased.retain(|range| range.strong_count() > 0);
        self.leased.shrink_to_fit();
        let mut kept: Vec<_> = self.leased.iter().filter_map(Weak::upgrade).map(|range| (*range).clone()).collect();
        kept.sort_unstable_by_key(|range| range.start);
        kept.push(memory.len()..memory.len());
        let mut start = 0;
        for range in kept {
            if range.start >= start + PAGE {
                memory.release(start..range.start);
            }
            start = start.max(range.end);
        }
        true
    }
}
