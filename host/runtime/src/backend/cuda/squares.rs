//! Measures a bucket's gradients on a device, in some of the steps.

use bucketline_collectives::Result;
use bucketline_core::DType;
use bucketline_cuda::{DeviceSlice, Gpu, Sketches};

use crate::backend::interface::Later;

/// It costs a launch and a pass over the gradients.
const STEPS_APART: u64 = 8;
/// One block of threads takes a run, so a bucket is cut into about this many, unless they would be shorter than this.
const RUNS: usize = 64;
const SHORTEST_RUN_BYTES: usize = 256 << 10;

/// Each batch with its number of runs.
struct Squares(Vec<(Sketches, usize)>);

/// Queues the sum of the squares of `gradients`, if `step` is one for that. A broken device is left for the step to
/// report.
pub fn queue(gpu: &Gpu, step: u64, dtype: DType, gradients: &[Option<DeviceSlice>]) -> Option<Box<dyn Later<f64>>> {
    if step % STEPS_APART != STEPS_APART - 1 || gradients.is_empty() {
        return None;
    }
    let bytes: usize = gradients.iter().flatten().map(DeviceSlice::bytes).sum();
    let run_bytes = bytes.div_ceil(RUNS).next_multiple_of(SHORTEST_RUN_BYTES).max(SHORTEST_RUN_BYTES);
    let mut runs = Vec::new();
    for gradient in gradients.iter().flatten() {
        let starts = (0..gradient.bytes()).step_by(run_bytes);
        runs.extend(starts.map(|start| (gradient, start..gradient.bytes().min(start + run_bytes))));
    }
    // Each is read on the stream that made it, which the packing then follows.
    let batches = runs.chunk_by(|a, b| a.0.stream() == b.0.stream());
    let batches = batches.map(|runs| Some((gpu.sketch(dtype, runs).ok()?, runs.len())));
    Some(Box::new(Squares(batches.collect::<Option<_>>()?)))
}

impl Later<f64> for Squares {
    fn get(&self) -> Result<Option<f64>> {
        let sum = |(sketches, runs): &(Sketches, usize)| {
            sketches.are_done().then(|| (0..*runs).map(|run| sketches.get(run).squares).sum::<f64>())
        };
        Ok(self.0.iter().map(sum).sum())
    }
}
