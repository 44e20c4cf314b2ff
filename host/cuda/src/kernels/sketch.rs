//! Launches the kernels of kernels/sketch.cu.

use bucketline_collectives::Result;
use bucketline_kernels::DType;
use bytemuck::{Pod, Zeroable};

use super::{launch, type_name};
use crate::driver::{Span, Stream, Words};

const RUNS: usize = 64;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SketchArgs {
    results: u64,
    runs: [[u64; 2]; RUNS],
}

/// For each of `runs`, two words that will hold an f64 each: the weighted sum of its values, and that of their squares.
pub fn sketch(stream: &Stream, dtype: DType, runs: &[Span<'_>]) -> Result<Words> {
    let (name, results) = (format!("sketch_{}", type_name(dtype)?), Words::new(stream.context, 2 * runs.len())?);
    for (number, batch) in runs.chunks(RUNS).enumerate() {
        let mut arguments = SketchArgs { results: results.address_of(2 * RUNS * number), ..SketchArgs::zeroed() };
        for (pair, run) in arguments.runs.iter_mut().zip(batch) {
            *pair = [run.address(), (run.len() / dtype.size()) as u64];
        }
        // SAFETY: the struct mirrors the kernel's, its counts come from the spans, and each block has two words.
        unsafe { launch(stream, &name, batch.len(), &arguments) }?;
    }
    Ok(results)
}
