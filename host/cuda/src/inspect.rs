//! Looks at the trainer's values in the order of its stream, without making the host wait.

use std::ops::Range;

use bucketline_collectives::{Error, Result};
use bucketline_kernels::{DType, Sketch};

use crate::Gpu;
use crate::driver::{DeviceSlice, Event, Words};
use crate::kernels::dense::{Change, Piece, move_values};
use crate::kernels::sketch::sketch;

/// Sketches that a device is making.
pub struct Sketches {
    results: Words,
    done: Event,
}

impl Sketches {
    /// Whether the device has made them.
    pub fn are_done(&self) -> bool {
        self.done.is_done().unwrap_or(false)
    }

    /// That of the run of this `number`, once they are done.
    pub fn get(&self, number: usize) -> Sketch {
        let [sum, squares] = [0, 1].map(|at| f64::from_bits(self.results.get(2 * number + at)));
        Sketch { sum, squares }
    }
}

impl Gpu {
    /// Queues a sketch of each of `runs`, some bytes of a tensor of a real `dtype`. All are ready on one stream.
    pub fn sketch(&self, dtype: DType, runs: &[(&DeviceSlice, Range<usize>)]) -> Result<Sketches> {
        if runs.iter().any(|(tensor, bytes)| bytes.end > tensor.bytes()) {
            return Err(Error::Internal("a sample lies outside its tensor".into()));
        }
        let (stream, _) = self.streams_of(runs.iter().map(|(tensor, _)| *tensor))?;
        let spans: Vec<_> = runs.iter().map(|(tensor, bytes)| tensor.span().part(bytes.clone())).collect();
        Ok(Sketches { results: sketch(&stream, dtype, &spans)?, done: stream.mark()? })
    }

    /// Queues the setting of each tensor's word in `overflows`, given by its number, if it holds an infinity or a NaN.
    pub fn watch_for_overflow(&self, dtype: DType, tensors: &[(DeviceSlice, usize)], overflows: &Words) -> Result<()> {
        let (stream, _) = self.streams_of(tensors.iter().map(|(tensor, _)| tensor))?;
        let pieces: Vec<_> = tensors
            .iter()
            .map(|(tensor, word)| Piece { source: Some(tensor.span()), target: tensor.span(), word: *word })
            .collect();
        move_values(&stream, Change { overflows: Some(overflows), ..Change::scaling(dtype.real(), 1.0) }, &pieces)
    }
}
