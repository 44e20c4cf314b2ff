//! Shares large loops out among threads. Every element is computed as it would be by one.

use std::thread;

use crate::squares::copy_and_measure;
use crate::{DType, Operand, Reduction};

/// Starting a thread takes as long as some hundred KiB do.
const LEAST_FOR_A_THREAD: usize = 2 << 20;
/// A whole number of pages, and of elements of any type.
const GRAIN: usize = 4096;

/// The length of each thread's part.
fn part_bytes(len: usize, threads: usize) -> usize {
    len.div_ceil(threads.min(len / LEAST_FOR_A_THREAD).max(1)).next_multiple_of(GRAIN).max(GRAIN)
}

/// Runs `work` on each of `parts`. This thread takes the first, and any whose own thread is late or could not start.
fn share_out<T: Send>(parts: impl Iterator<Item = T>, work: impl Fn(T) + Sync) {
    let parts: Vec<_> = parts.map(|part| std::sync::Mutex::new(Some(part))).collect();
    let take = |at: usize| parts[at].lock().ok().and_then(|mut part| part.take()).into_iter().for_each(&work);
    thread::scope(|scope| {
        for at in 1..parts.len() {
            let _this_thread_will =
                thread::Builder::new().name("bucketline-part".into()).spawn_scoped(scope, move || take(at));
        }
        (0..parts.len()).for_each(take);
    });
}

/// `target.copy_from_slice(source)` on up to `threads` threads. Returns the values'
/// [`sum_of_squares`](crate::sum_of_squares).
pub fn copy_and_measure_on(threads: usize, dtype: DType, source: &[u8], target: &mut [u8]) -> f64 {
    let each = part_bytes(source.len(), threads);
    if each >= source.len() {
        return copy_and_measure(dtype, source, target);
    }
    let mut sums = vec![0.0; source.len().div_ceil(each)];
    share_out(source.chunks(each).zip(target.chunks_mut(each)).zip(&mut sums), |((source, target), sum)| {
        *sum = copy_and_measure(dtype, source, target);
    });
    sums.iter().sum()
}

impl Reduction {
    /// Replaces each of `buffers` by the reduction of them all, on up to `threads` threads.
    ///
    /// # Panics
    /// If they differ in length.
    pub fn apply_on(self, threads: usize, mut buffers: Vec<&mut [u8]>) {
        let len = buffers.first().map_or(0, |buffer| buffer.len());
        let each = part_bytes(len, threads);
        if each >= len {
            return self.apply(&mut buffers.into_iter().map(Operand::InOut).collect::<Vec<_>>());
        }
        let mut chunks: Vec<_> = buffers.iter_mut().map(|buffer| buffer.chunks_mut(each)).collect();
        let parts = std::iter::from_fn(|| chunks.iter_mut().map(|chunks| chunks.next().map(Operand::InOut)).collect());
        share_out(parts, |mut operands: Vec<_>| self.apply(&mut operands));
    }
}
