//! The buffers of a plan's dense buckets, kept from step to step.

use std::collections::HashMap;

use bucketline_collectives::{Backing, Lane, Result, Segment};

use crate::Buffers;

/// One for this step and one that last step's gradients may still be in. An older one is freed with its last lease.
const KEPT_FOR_A_BUCKET: usize = 2;

pub struct Pool {
    buffers: Buffers,
    spare: HashMap<usize, Vec<Segment>>,
}

impl Pool {
    pub fn new(buffers: Buffers) -> Self {
        Self { buffers, spare: HashMap::new() }
    }

    /// A buffer for the plan's bucket `index`.
    pub fn take(&mut self, index: usize, bytes: usize, lane: &Lane) -> Result<Segment> {
        let spare = self.spare.entry(index).or_default();
        match spare.iter().rposition(|segment| self.buffers.in_place || !segment.is_leased()) {
            Some(position) => Ok(spare.remove(position)),
            None => lane.allocate(bytes, if self.buffers.retained { Backing::AtOnce } else { Backing::OnTouch }),
        }
    }

    pub fn give_back(&mut self, index: usize, segment: Segment) {
        if self.buffers.retained {
            let spare = self.spare.entry(index).or_default();
            spare.push(segment);
            spare.drain(..spare.len().saturating_sub(KEPT_FOR_A_BUCKET));
        }
    }

    pub fn clear(&mut self) {
        self.spare.clear();
    }
}
