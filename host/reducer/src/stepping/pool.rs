//! The buffers of a plan's dense buckets, kept from step to step.

use std::collections::HashMap;

use bucketline_collectives::{Backing, Lane, Result, Segment};

use crate::plan::Bucket;

/// One for this step and one that last step's gradients may still be in. An older one shrinks to its leases.
const KEPT_FOR_A_BUCKET: usize = 2;

/// How the buffers of dense buckets are used.
#[derive(Clone, Copy, Debug)]
pub struct Buffers {
    /// The trainer's gradients are views of the buckets. That saves their memory, but rules out reducing one again.
    pub in_place: bool,
    /// They are kept between steps. If not, each step takes fresh memory as its gradients arrive.
    pub retained: bool,
}

pub struct Pool {
    pub buffers: Buffers,
    spare: HashMap<usize, Vec<Segment>>,
}

impl Pool {
    pub fn new(buffers: Buffers) -> Self {
        Self { buffers, spare: HashMap::new() }
    }

    /// A buffer for `bucket`, which is number `index` of the plan.
    pub fn take(&mut self, index: usize, bucket: &Bucket, lane: &Lane) -> Result<Segment> {
        // A guest may fail, and the gradients must then still be there.
        let may_overwrite = self.buffers.in_place && bucket.recipe.custom.is_none();
        let spare = self.spare.entry(index).or_default();
        match spare.iter().rposition(|segment| may_overwrite || !segment.is_leased()) {
            Some(position) => Ok(spare.remove(position)),
            None => lane.allocate(bucket.bytes, if self.buffers.retained { Backing::AtOnce } else { Backing::OnTouch }),
        }
    }

    pub fn give_back(&mut self, index: usize, segment: Option<Segment>) {
        if self.buffers.retained {
            let spare = self.spare.entry(index).or_default();
            spare.extend(segment);
            spare.drain(..spare.len().saturating_sub(KEPT_FOR_A_BUCKET));
        }
    }

    pub fn clear(&mut self) {
        self.spare.clear();
    }
}
