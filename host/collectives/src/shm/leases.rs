//! Which bytes of a segment something outside Rust, such as a tensor, still refers to.

use std::ops::Range;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

/// The ranges of a segment's leases, some of which have ended.
#[derive(Default)]
pub struct Leases(Mutex<Vec<Weak<Range<usize>>>>);

impl Leases {
    /// The lease lasts as long as the result.
    pub fn add(&self, range: Range<usize>) -> Arc<Range<usize>> {
        let (range, mut all) = (Arc::new(range), self.0.lock());
        if all.len() == all.capacity() {
            all.retain(|range| range.strong_count() > 0);
            let alive = all.len();
            all.reserve(alive);
        }
        all.push(Arc::downgrade(&range));
        range
    }

    pub fn alive(&self) -> Vec<Range<usize>> {
        let mut all = self.0.lock();
        all.retain(|range| range.strong_count() > 0);
        all.shrink_to_fit();
        all.iter().filter_map(Weak::upgrade).map(|range| (*range).clone()).collect()
    }
}
