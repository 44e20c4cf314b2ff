//! Sketches of some of this rank's weights at one moment.

use std::ops::Range;

use bucketline_core::checks::{Block, Digest, Part};
use bucketline_core::{DType, Device, Parameter};
use bucketline_kernels::Sketch;

use crate::Gradient;
use crate::backend::{Backends, Later};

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

/// A parameter's values, dense and in an order that all ranks share, with their type.
pub type Weights<'a> = (DType, Gradient<'a>);

struct Entry {
    parameter: usize,
    part: Part,
    dtype: DType,
    values: usize,
    /// Its batch, and its place in that.
    source: (usize, usize),
}

/// The blocks of one type on one device, which are sketched in one call.
struct Batch<'a> {
    kind: (Device, DType),
    runs: Vec<(Gradient<'a>, Range<usize>)>,
}

pub struct Sample {
    entries: Vec<Entry>,
    batches: Vec<Box<dyn Later<Vec<Sketch>>>>,
}

impl Sample {
    /// `weights` has those of each block's parameter, unless it is left out. Nothing if some cannot be read now.
    pub fn take(
        blocks: &[Block],
        weights: &[Option<Weights<'_>>],
        parameters: &[Parameter],
        backends: &mut Backends,
    ) -> Option<Self> {
        let (mut entries, mut batches) = (Vec::new(), Vec::<Batch<'_>>::new());
        for (Block { parameter, elements, part }, &weights) in blocks.iter().zip(weights) {
            let Some((dtype, values)) = weights else { continue };
            let kind = (parameters[*parameter].device, dtype.real());
            let batch = batches.iter().position(|batch| batch.kind == kind).unwrap_or_else(|| {
                batches.push(Batch { kind, runs: Vec::new() });
                batches.len() - 1
            });
            let runs = &mut batches[batch].runs;
            entries.push(Entry {
                parameter: *parameter,
                part: *part,
                dtype,
                values: elements.len(),
                source: (batch, runs.len()),
            });
            runs.push((values, elements.start * dtype.size()..elements.end * dtype.size()));
        }
        let sketch = |Batch { kind: (device, dtype), runs }| backends.of(device).sketch(dtype, &runs);
        Some(Self { entries, batches: batches.into_iter().map(sketch).collect::<Option<_>>()? })
    }

    /// One for each block that was not left out, once the devices are done.
    pub fn digests(&self) -> Option<Vec<Digest>> {
        let batches: Vec<_> = self.batches.iter().map(|batch| batch.get().ok()?).collect::<Option<_>>()?;
        let sketch_of = |entry: &Entry| batches[entry.source.0][entry.source.1];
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
        Some(self.entries.iter().map(digest).collect())
    }
}
