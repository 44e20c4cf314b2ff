//! The buffers of a plan's dense buckets, kept from step to step.

use std::collections::{HashMap, HashSet};

use bucketline_collectives::{Backing, ChannelQueue, Result, Segment};
use bucketline_core::plan::Bucket;

/// One for this step and one that last step's gradients may still be in. An older one shrinks to its leases.
const KEPT_FOR_A_BUCKET: usize = 2;
/// A parameter's gradients count as kept once they have outlasted this many buffers. One may be chance.
const OUTLASTED_BY_KEPT: usize = 2;

pub struct Pool {
    /// The trainer's gradients are views of the buckets.
    in_place: bool,
    /// Buffers are kept between steps. If not, each step takes fresh memory as its gradients arrive.
    is_retained: bool,
    spare: HashMap<usize, Vec<Segment>>,
    /// For a parameter, how many buffers were given up while one of its gradients lay in them.
    outlasted: HashMap<usize, usize>,
}

impl Pool {
    pub fn new(in_place: bool, is_retained: bool) -> Self {
        Self { in_place, is_retained, spare: HashMap::new(), outlasted: HashMap::new() }
    }

    /// A buffer for `bucket`, which is number `index` of the plan.
    pub fn take(&mut self, index: usize, bucket: &Bucket, queue: &ChannelQueue) -> Result<Segment> {
        // A guest may fail, and the gradients must then still be there.
        let may_overwrite = self.in_place && bucket.recipe.custom.is_none();
        let spare = self.spare.entry(index).or_default();
        if let Some(position) = spare.iter().rposition(|segment| may_overwrite || !segment.is_leased()) {
            let segment = spare.remove(position);
            // Any other is left from a step that this rank abandoned, which gave it back late.
            may_overwrite.then(|| spare.clear());
            return Ok(segment);
        }
        if spare.len() >= KEPT_FOR_A_BUCKET {
            let leased: HashSet<_> = spare.remove(0).leased().into_iter().collect();
            for member in bucket.members.iter().filter(|member| leased.contains(&member.range)) {
                *self.outlasted.entry(member.parameter).or_default() += 1;
            }
        }
        queue.allocate(bucket.bytes, if self.is_retained { Backing::AtOnce } else { Backing::OnTouch })
    }

    /// Whether the trainer keeps the gradients of `parameter` from step to step. As views of their bucket, they would
    /// cost a new buffer each.
    pub fn is_kept(&self, parameter: usize) -> bool {
        self.outlasted.get(&parameter).is_some_and(|&count| count >= OUTLASTED_BY_KEPT)
    }

    pub fn give_back(&mut self, index: usize, segment: Segment) {
        if self.is_retained {
            let spare = self.spare.entry(index).or_default();
            spare.push(segment);
            spare.drain(..spare.len().saturating_sub(KEPT_FOR_A_BUCKET));
        }
    }

    pub fn clear(&mut self) {
        self.spare.clear();
    }
}
