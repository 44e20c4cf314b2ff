//! Launches the kernels of kernels/matrix.cu. Each call panics if a span does not fit its shape.

use bucketline_collectives::Result;
use bucketline_kernels::compress::{Factor, Shape};

use super::launch;
use crate::driver::{Memory, Span, Stream, THREADS};

const SIDE: usize = 16;
const MATRICES: usize = 96;
const F32: usize = size_of::<f32>();

/// The product.
pub fn multiply(stream: &Stream, a: Factor<Span<'_>>, b: Factor<Span<'_>>) -> Result<Memory> {
    assert!(a.shape.columns == b.shape.rows && [a, b].iter().all(|each| each.values.len() == each.shape.len() * F32));
    let (rows, columns, (a_row, a_column), (b_row, b_column)) =
        (a.shape.rows, b.shape.columns, a.strides(), b.strides());
    let product = Memory::new(stream, rows * columns * F32)?;
    let [left, right] = [(a, [rows, a_row, a_column]), (b, [columns, b_column, b_row])]
        .map(|(factor, [outer, across, along])| [factor.values.address(), outer as u64, across as u64, along as u64]);
    let words = [left, right, [a.shape.columns as u64, product.address(), 0, 0]];
    // SAFETY: the words begin with those of `ProductArgs`, and the lengths were checked.
    unsafe { launch(stream, "multiply_matrices", rows.div_ceil(SIDE) * columns.div_ceil(SIDE), &words) }?;
    Ok(product)
}

/// Orthonormal columns for each of `matrices`, which one launch works on side by side.
pub fn orthogonalize(stream: &Stream, matrices: &[(Span<'_>, Shape)]) -> Result<Vec<Memory>> {
    let mut results = Vec::new();
    for batch in matrices.chunks(MATRICES) {
        let (mut words, mut scratches) = ([[0; 5]; MATRICES], Vec::new());
        for (words, &(values, shape)) in words.iter_mut().zip(batch) {
            assert!(values.len() == shape.len() * F32 && shape.columns <= THREADS);
            let (scratch, result) = (Memory::new(stream, 2 * values.len())?, Memory::new(stream, values.len())?);
            *words = [values.address(), shape.rows as u64, shape.columns as u64, scratch.address(), result.address()];
            scratches.push(scratch);
            results.push(result);
        }
        // SAFETY: the words are those of `OrthogonalArgs`, and each block's memories fit its shape.
        unsafe { launch(stream, "orthogonalize", batch.len(), &words) }?;
    }
    Ok(results)
}
