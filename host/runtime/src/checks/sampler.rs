//! Samples this rank's weights around each optimizer step.

use std::collections::VecDeque;

use bucketline_core::Parameter;
use bucketline_core::checks::{Block, Digest, Part, Replicas, Sampled, Samples};

use super::sketches::{Sample, Weights};
use crate::Reduced;
use crate::backend::Backends;

/// With an optimizer for each parameter, sampling after every one would cost too much.
const MOST_OPTIMIZERS: u32 = 4;
/// How many tables have a row of their last gradient compared, and how much of that row.
const RECENT_TABLES: usize = 4;
const RECENT_VALUES: usize = 256;

/// When the trainer shows its weights. Programs move them apart for a while, as SAM does around its second backward and
/// a sharded optimizer before it gathers them. So only a difference at both moments counts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Moment {
    /// An optimizer has made a step.
    AfterOptimizer,
    /// The first forward of a step begins.
    BeforeForward,
}

#[derive(Default)]
struct Taking {
    step: u64,
    optimizers: u32,
    after_optimizer: Option<Sample>,
    has_begun: bool,
    before_forward: Option<Sample>,
}

#[derive(Default)]
pub struct Sampler {
    pub replicas: Replicas,
    blocks: Vec<Block>,
    taking: Taking,
    unread: VecDeque<Taking>,
}

impl Sampler {
    /// Chooses the blocks for `step`, given the `results` of the one before.
    pub fn prepare(&mut self, step: u64, results: &[(usize, Reduced)], parameters: &[Parameter]) {
        let recent_row = |(parameter, result): &(usize, Reduced)| {
            let Reduced::Sparse(table) = result else { return None };
            let width: usize = parameters[*parameter].shape.iter().skip(1).product();
            let indices: &[i64] = bytemuck::try_cast_slice(&table.indices).ok().filter(|_| table.sparse_dims == 1)?;
            let start = *indices.get((step as usize).checked_rem(table.count)?)? as usize * width;
            Some(Block {
                parameter: *parameter,
                elements: start..start + width.min(RECENT_VALUES),
                part: Part::RecentRows,
            })
        };
        self.blocks = self.replicas.blocks();
        self.blocks.extend(results.iter().filter_map(recent_row).take(RECENT_TABLES));
        self.taking = Taking { step, ..Taking::default() };
    }

    /// The parameter of each block that is wanted at this `moment`.
    pub fn wanted(&mut self, moment: Moment) -> Vec<usize> {
        let taking = &mut self.taking;
        if taking.has_begun {
            return Vec::new();
        }
        if moment == Moment::BeforeForward {
            taking.has_begun = true;
        } else {
            self.replicas.has_optimizer = true;
            (taking.optimizers, taking.after_optimizer) = (taking.optimizers.saturating_add(1), None);
            if taking.optimizers > MOST_OPTIMIZERS {
                return Vec::new();
            }
        }
        self.blocks.iter().map(|block| block.parameter).collect()
    }

    pub fn sample(
        &mut self,
        moment: Moment,
        weights: &[Option<Weights<'_>>],
        parameters: &[Parameter],
        backends: &mut Backends,
    ) {
        let sample = Sample::take(&self.blocks, weights, parameters, backends);
        match moment {
            Moment::AfterOptimizer => self.taking.after_optimizer = sample,
            Moment::BeforeForward => self.taking.before_forward = sample,
        }
    }

    /// Ends the sampling for `step`.
    pub fn report(&mut self, step: u64) -> Samples {
        let taken = std::mem::replace(&mut self.taking, Taking { has_begun: true, ..Taking::default() });
        // After a step that failed, the ranks may hold blocks of different steps.
        let taken = if taken.step == step { taken } else { Taking { step, ..Taking::default() } };
        let is_turn_over = taken.before_forward.is_some() && (taken.optimizers > 0 || !self.replicas.has_optimizer);
        self.unread.push_back(taken);
        let complete: Vec<_> = self.unread.iter().map_while(Taking::read).collect();
        self.unread.drain(..complete.len());
        Samples { complete, is_turn_over }
    }
}

impl Taking {
    /// Nothing until the devices are done.
    fn read(&self) -> Option<Sampled> {
        let digests = |sample: &Option<Sample>| sample.as_ref().map_or(Some(Vec::new()), Sample::digests);
        let sums = |digests: &[Digest]| digests.iter().map(|digest| digest.sum).collect::<Vec<_>>();
        let (before_forward, earlier) = (digests(&self.before_forward)?, sums(&digests(&self.after_optimizer)?));
        let differs = earlier.len() == before_forward.len() && earlier != sums(&before_forward);
        let (follows_optimizer, after_optimizer) = (self.optimizers > 0, differs.then_some(earlier));
        Some(Sampled { step: self.step, follows_optimizer, before_forward, after_optimizer })
    }
}
