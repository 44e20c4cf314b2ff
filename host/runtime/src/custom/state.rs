//! What a guest keeps for each value of a parameter. A step's changes stay apart until it has succeeded.

use std::collections::HashMap;
use std::ops::Range;

use bucketline_kernels::Buffer;
use bytemuck::{cast_slice, cast_slice_mut};

struct Kept {
    committed: Buffer,
    staged: Buffer,
}

/// A parameter whose state has only ever been zeros takes no memory.
#[derive(Default)]
pub struct State(HashMap<usize, Kept>);

impl State {
    pub fn read(&self, parameter: usize, range: Range<usize>, values: &mut [f32]) {
        match self.0.get(&parameter) {
            Some(kept) => values.copy_from_slice(&cast_slice(&kept.committed)[range]),
            None => values.fill(0.0),
        }
    }

    /// A step must stage all `count` values of a parameter before that is committed.
    pub fn stage(&mut self, parameter: usize, count: usize, range: Range<usize>, values: &[f32]) {
        if self.0.contains_key(&parameter) || values.iter().fold(0, |bits, value| bits | value.to_bits()) != 0 {
            let zeros = || Buffer::zeroed(count * size_of::<f32>());
            let kept = self.0.entry(parameter).or_insert_with(|| Kept { committed: zeros(), staged: zeros() });
            cast_slice_mut(&mut kept.staged)[range].copy_from_slice(values);
        }
    }

    pub fn commit(&mut self, parameter: usize) {
        if let Some(Kept { committed, staged }) = self.0.get_mut(&parameter) {
            std::mem::swap(committed, staged);
        }
    }
}
