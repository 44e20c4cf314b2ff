//! Which weights the ranks compare in a step. It follows from what all ranks know, so it is the same on each.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{Device, Layout, Parameter};

/// All weights are compared within this many steps, unless they are in large tables.
const MOST_STEPS: usize = 90;
/// Fewer values in a step would save no time.
const LEAST_VALUES: usize = 8192;
/// Finding a tensor takes as long as reading this many values does.
const VALUES_FOR_A_TENSOR: usize = 2048;
/// The most values of sparse tables in a step. A step reads little of a table, so a share of it could cost more.
const TABLE_VALUES_ON_CPU: usize = 32 << 10;
const TABLE_VALUES_ON_DEVICE: usize = 4 << 20;
/// A step's share is cut into about this many blocks, since a shorter block shows a smaller difference.
const BLOCKS: usize = 16;
/// The start of this many parameters is compared in every step, which shows a difference in all of them at once.
const FIXED_PARAMETERS: usize = 4;
const FIXED_VALUES: usize = 256;

/// Blocks that are always compared together.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Part {
    /// Those of every step.
    Fixed,
    /// The share of that number of the dense parameters.
    Dense(usize),
    /// The same for the sparse ones.
    Tables(usize),
    /// Rows that the last step had a gradient for.
    RecentRows,
}

/// Weights that get one sketch.
pub struct Block {
    /// Their parameter.
    pub parameter: usize,
    /// A complex number counts as one.
    pub elements: Range<usize>,
    /// The blocks that it is compared with.
    pub part: Part,
}

/// Parameters laid end to end, and cut into one share for each step.
#[derive(Default)]
struct Cycle {
    /// Each parameter with its places.
    parameters: Vec<(usize, Range<usize>)>,
    steps: usize,
    share: usize,
}

#[derive(Default)]
pub struct Schedule {
    fixed: Vec<(usize, usize)>,
    dense: Cycle,
    tables: Cycle,
}

fn elements_of(parameter: &Parameter) -> usize {
    parameter.bytes() / parameter.dtype.size()
}

impl Cycle {
    fn new(members: &[usize], parameters: &[Parameter], most_in_a_step: usize) -> Self {
        let mut end = 0;
        let place = |&at: &usize| {
            let start = end + VALUES_FOR_A_TENSOR;
            end = start + elements_of(&parameters[at]);
            (at, start..end)
        };
        let parameters = members.iter().map(place).collect();
        let share = end.div_ceil(MOST_STEPS).clamp(LEAST_VALUES, most_in_a_step);
        Self { parameters, steps: end.div_ceil(share), share }
    }

    fn add_blocks(&self, turn: u64, part: fn(usize) -> Part, blocks: &mut Vec<Block>) {
        let Some(number) = (turn as usize).checked_rem(self.steps) else { return };
        let (start, end) = (number * self.share, (number + 1) * self.share);
        let longest = self.share.div_ceil(BLOCKS).max(LEAST_VALUES);
        let first = self.parameters.partition_point(|(_, places)| places.end <= start);
        for (parameter, places) in self.parameters[first..].iter().take_while(|(_, places)| places.start < end) {
            let (from, to) = (start.max(places.start) - places.start, end.min(places.end) - places.start);
            let block = |from: usize| Block {
                parameter: *parameter,
                elements: from..to.min(from + longest),
                part: part(number),
            };
            blocks.extend((from..to).step_by(longest).map(block));
        }
    }
}

impl Schedule {
    /// `trained` are those of `parameters` that have had a gradient, in order.
    pub fn new(trained: &[usize], parameters: &[Parameter]) -> Self {
        let (dense, tables): (Vec<usize>, Vec<usize>) = trained
            .iter()
            .filter(|&&at| parameters[at].bytes() > 0)
            .partition(|&&at| parameters[at].layout == Layout::Dense);
        let is_on_cpu = tables.iter().any(|&at| parameters[at].device == Device::Cpu);
        let spread = dense.iter().rev().step_by(dense.len().div_ceil(FIXED_PARAMETERS).max(1));
        Self {
            fixed: spread.map(|&at| (at, elements_of(&parameters[at]).min(FIXED_VALUES))).collect(),
            dense: Cycle::new(&dense, parameters, usize::MAX),
            tables: Cycle::new(
                &tables,
                parameters,
                if is_on_cpu { TABLE_VALUES_ON_CPU } else { TABLE_VALUES_ON_DEVICE },
            ),
        }
    }

    pub fn blocks(&self, turn: u64) -> Vec<Block> {
        let fixed = |&(parameter, len): &(usize, usize)| Block { parameter, elements: 0..len, part: Part::Fixed };
        let mut blocks = self.fixed.iter().map(fixed).collect();
        self.dense.add_blocks(turn, Part::Dense, &mut blocks);
        self.tables.add_blocks(turn, Part::Tables, &mut blocks);
        blocks
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType;

    #[test]
    fn any_90_steps_cover_every_element() {
        for lengths in [vec![1], vec![0, 5, 1_000_003, 1, 40_000], vec![7; 3000]] {
            let declare = |&len: &usize| Parameter {
                name: String::new(),
                shape: vec![len],
                dtype: DType::F32,
                device: Device::Cpu,
                layout: if len == 40_000 { Layout::Sparse } else { Layout::Dense },
                trainable: true,
            };
            let parameters: Vec<_> = lengths.iter().map(declare).collect();
            let schedule = Schedule::new(&(0..lengths.len()).collect::<Vec<_>>(), &parameters);
            let mut seen: Vec<_> = lengths.iter().map(|&len| vec![false; len]).collect();
            (17..107)
                .flat_map(|step| schedule.blocks(step))
                .for_each(|block| seen[block.parameter][block.elements].fill(true));
            assert!(seen.iter().flatten().all(|&is_seen| is_seen));
        }
    }
}
