//! Sketches of some of this rank's weights at one moment.

use std::collections::HashMap;
use std::sync::Arc;

use bucketline_cuda::{Gpu, Sketches};
use bucketline_kernels::{DType, Sketch, sketch};
use serde::{Deserialize, Serialize};

use super::schedule::{Block, Part};
use crate::{Device, Gradient, Parameter};

/// How far apart one step's rounding can put two ranks, relative to the weights' size. The wider types leave room for
/// the rounding of a sketch itself. In 16 bits, that much room would hide real differences.
fn rounding_of(dtype: DType) -> f64 {
    match dtype.real() {
        DType::F16 => 3.0 * 2_f64.powi(-10),
        DType::BF16 => 3.0 * 2_f64.powi(-7),
        _ => 32.0 * f64::from(f32::EPSILON),
    }
}

/// Weights that start at zero are rounded as coarsely as what is added to them, taken as this share of the others.
const LEAST_SIZE: f64 = 1.0 / 8.0;

/// When the trainer shows its weights. Programs move them apart for a while, as SAM does around its second backward and
/// a sharded optimizer before it gathers them. So only a difference at both moments counts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Moment {
    /// An optimizer has made a step.
    AfterOptimizer,
    /// The first forward of a step begins.
    BeforeForward,
}

/// A parameter's values, dense and in an order that all ranks share, with their type.
pub type Weights<'a> = (DType, Gradient<'a>);

/// What is sent of a block.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Digest {
    pub parameter: usize,
    pub part: Part,
    pub sum: f64,
    /// How much one step's rounding can change `sum`.
    pub rounding: f32,
}

enum Source {
    Cpu(Sketch),
    /// A launch, and a run of it.
    Device(usize, usize),
}

struct Entry {
    parameter: usize,
    part: Part,
    dtype: DType,
    values: usize,
    source: Source,
}

pub struct Sample {
    entries: Vec<Entry>,
    launches: Vec<Sketches>,
}

impl Sample {
    /// `weights` has those of each block's parameter, unless it is left out. Nothing if some cannot be read now.
    pub fn take(
        blocks: &[Block],
        weights: &[Option<Weights<'_>>],
        parameters: &[Parameter],
        gpus: &[Arc<Gpu>],
    ) -> Option<Self> {
        let (mut entries, mut runs, mut launch_of) = (Vec::new(), Vec::<Vec<_>>::new(), HashMap::new());
        for (Block { parameter, elements, part }, &weights) in blocks.iter().zip(weights) {
            let Some((dtype, values)) = weights else { continue };
            let bytes = elements.start * dtype.size()..elements.end * dtype.size();
            let source = match (values, parameters[*parameter].device) {
                (Gradient::Dense(values), _) => Source::Cpu(sketch(dtype, values.get(bytes.clone())?)),
                (Gradient::DeviceDense(values), Device::Cuda(number)) => {
                    let launch = *launch_of.entry((number, dtype.real())).or_insert(runs.len());
                    runs.resize_with(launch_of.len(), Vec::new);
                    runs[launch].push((values, bytes.clone()));
                    Source::Device(launch, runs[launch].len() - 1)
                }
                _ => return None,
            };
            entries.push(Entry { parameter: *parameter, part: *part, dtype, values: elements.len(), source });
        }
        let mut kinds: Vec<_> = launch_of.into_iter().collect();
        kinds.sort_by_key(|&(_, launch)| launch);
        // It fails while the trainer captures a CUDA graph. A broken device is left for the step to report.
        let launches =
            kinds.into_iter().map(|((number, dtype), launch)| gpus[number].sketch(dtype, &runs[launch]).ok());
        Some(Self { entries, launches: launches.collect::<Option<_>>()? })
    }

    pub fn is_done(&self) -> bool {
        self.launches.iter().all(Sketches::are_done)
    }

    /// One for each block that was not left out, once it is done.
    pub fn digests(&self) -> Vec<Digest> {
        let sketch_of = |entry: &Entry| match entry.source {
            Source::Cpu(sketch) => sketch,
            Source::Device(launch, run) => self.launches[launch].get(run),
        };
        let squares: f64 =
            self.entries.iter().map(|entry| sketch_of(entry).squares).filter(|sum| sum.is_finite()).sum();
        let mean_square = squares / self.entries.iter().map(|entry| entry.values).sum::<usize>() as f64;
        let digest = |entry: &Entry| {
            let Sketch { sum, squares } = sketch_of(entry);
            let size = squares.sqrt().max(LEAST_SIZE * (mean_square * entry.values as f64).sqrt());
            Digest {
                parameter: entry.parameter,
                part: entry.part,
                sum,
                rounding: (size * rounding_of(entry.dtype)) as f32,
            }
        };
        self.entries.iter().map(digest).collect()
    }
}
