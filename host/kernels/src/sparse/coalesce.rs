//! From a tensor's indices and values to sorted rows, and back to indices.

use std::ops::Range;

use super::sort::{Entry, distinct_keys, sorted};
use super::{LANES, Rows, SparseError};
use crate::dispatch::dispatch;
use crate::element::{Element, Number, load, store};
use crate::kernel::Kernel;
use crate::prefetch::prefetch;
use crate::{Buffer, DType};

/// Sorting scatters the reads, so each row is fetched while this many before it are summed.
const ROWS_AHEAD: usize = 16;

/// A sparse tensor in PyTorch's coordinate format. Indices may repeat and come in any order.
#[derive(Clone, Copy, Debug)]
pub struct Coo<'a> {
    /// The type of the values.
    pub dtype: DType,
    /// The sparse dimensions, then the dense ones.
    pub shape: &'a [usize],
    /// How many leading dimensions are sparse.
    pub sparse_dims: usize,
    /// The number of entries.
    pub count: usize,
    /// `sparse_dims` runs of `count` indices.
    pub indices: &'a [i64],
    /// `count` rows.
    pub values: &'a [u8],
}

/// A tensor whose entries are in order, but not yet summed.
pub struct Sorted<'a> {
    /// Ascending and distinct.
    pub keys: Vec<u64>,
    /// An [`Entry`] for each row of `values`, in the order of their keys.
    entries: Buffer,
    dtype: DType,
    width: usize,
    values: &'a [u8],
}

impl Sorted<'_> {
    /// All rows, as [`Coo::coalesce`] gives them.
    pub fn sum(&self) -> Rows {
        let mut values = Buffer::scratch(self.keys.len() * self.width * self.dtype.real().accumulator().size());
        self.sum_into(0..self.keys.len(), &mut values);
        Rows { keys: self.keys.clone(), values }
    }

    /// Writes the values of those rows that have these positions in [`Sorted::keys`].
    pub fn sum_into(&self, rows: Range<usize>, totals: &mut [u8]) {
        let entries: &[Entry] = bytemuck::cast_slice(&self.entries);
        let first_entry = |row| self.keys.get(row).map(|key| entries.partition_point(|entry| entry[0] < *key));
        let [start, end] = [rows.start, rows.end].map(|row| first_entry(row).unwrap_or(entries.len()));
        let Self { dtype, width, values, .. } = *self;
        dispatch(dtype, SumDuplicates { entries: &entries[start..], count: end - start, values, width, totals });
    }
}

impl<'a> Coo<'a> {
    /// Sorts the rows and sums those of one key in their order. Values stay unrounded, in the accumulator type.
    pub fn coalesce(&self) -> Result<Rows, SparseError> {
        self.sort().map(|sorted| sorted.sum())
    }

    /// The first half of [`Coo::coalesce`], which finds every fault and reads no value.
    pub fn sort(&self) -> Result<Sorted<'a>, SparseError> {
        let Self { dtype, shape, sparse_dims, count, indices, values } = *self;
        let row_bytes = checked_row_bytes(dtype, (shape, sparse_dims), count, [size_of_val(indices), values.len()])
            .ok_or_else(|| SparseError::Malformed(shape.to_vec()))?;
        let mut buffer = Buffer::scratch(count * size_of::<u64>());
        let keys: &mut [u64] = bytemuck::cast_slice_mut(&mut buffer);
        keys.fill(0);
        for (dimension, indices) in indices.chunks(count.max(1)).enumerate() {
            let length = shape[dimension];
            for (key, &index) in keys.iter_mut().zip(indices) {
                if index as u64 >= length as u64 {
                    return Err(SparseError::OutOfRange { index, dimension, length });
                }
                *key = *key * length as u64 + index as u64;
            }
        }
        let entries = sorted(buffer, shape[..sparse_dims].iter().product());
        let keys = distinct_keys(bytemuck::cast_slice(&entries));
        Ok(Sorted { keys, entries, dtype, width: row_bytes / dtype.real().size(), values })
    }
}

/// The bytes in a row of a [`Coo`], if parts of these lengths in bytes fit it and every key fits in 63 bits.
pub fn checked_row_bytes(
    dtype: DType,
    (shape, sparse_dims): (&[usize], usize),
    count: usize,
    [indices, values]: [usize; 2],
) -> Option<usize> {
    let (sparse, dense) = shape.split_at_checked(sparse_dims)?;
    let product = |lengths: &[usize], start| lengths.iter().try_fold(start, |all: usize, &n| all.checked_mul(n));
    i64::try_from(product(sparse, 1)?).ok()?;
    let row_bytes = product(dense, dtype.size())?;
    let fits =
        indices == product(&[sparse_dims, count], size_of::<i64>())? && values == row_bytes.checked_mul(count)?;
    fits.then_some(row_bytes)
}

impl Rows {
    /// The keys as [`Coo::indices`], for sparse dimensions of the given lengths.
    pub fn indices(&self, sparse_shape: &[usize]) -> Buffer {
        let count = self.keys.len();
        let mut buffer = Buffer::scratch(sparse_shape.len() * count * size_of::<i64>());
        let indices: &mut [u64] = bytemuck::cast_slice_mut(&mut buffer);
        if !indices.is_empty() {
            let (first, others) = indices.split_at_mut(count);
            first.copy_from_slice(&self.keys);
            for (run, &length) in others.chunks_mut(count).zip(&sparse_shape[1..]).rev() {
                for (index, rest) in run.iter_mut().zip(&mut *first) {
                    (*index, *rest) = (*rest % length as u64, *rest / length as u64);
                }
            }
        }
        buffer
    }
}

struct SumDuplicates<'a> {
    /// The first `count` are summed, and a few more are fetched for the next call.
    entries: &'a [Entry],
    count: usize,
    values: &'a [u8],
    width: usize,
    totals: &'a mut [u8],
}

impl Kernel for SumDuplicates<'_> {
    type Output = ();

    #[inline(always)]
    fn run<E: Element>(self) {
        let (row_bytes, total_bytes) = (self.width * size_of::<E>(), self.width * size_of::<E::Wide>());
        let row_at = |position: u64| &self.values[position as usize * row_bytes..][..row_bytes];
        let mut ahead = self.entries.iter().skip(ROWS_AHEAD);
        for (row, run) in self.entries[..self.count].chunk_by(|a, b| a[0] == b[0]).enumerate() {
            let total = &mut self.totals[row * total_bytes..][..total_bytes];
            for (repeat, &[_, position]) in run.iter().enumerate() {
                ahead.next().inspect(|&&[_, later]| prefetch(row_at(later)));
                add_row::<E>(total, row_at(position), repeat == 0);
            }
        }
    }
}

/// Adds `row` to `total`, which is in the accumulator type, or starts it if this is the `first`.
#[inline(always)]
fn add_row<E: Element>(total: &mut [u8], row: &[u8], first: bool) {
    #[inline(always)]
    fn block<E: Element, const N: usize>(total: &mut [u8], row: &[u8], first: bool, column: usize) {
        let mut sum = load::<E, N>(row, column);
        if !first {
            for (sum, before) in sum.iter_mut().zip(load::<E::Wide, N>(total, column)) {
                *sum = before.plus(*sum);
            }
        }
        store(total, column, &sum);
    }

    let width = row.len() / size_of::<E>();
    let whole = width - width % LANES;
    for column in (0..whole).step_by(LANES) {
        block::<E, LANES>(total, row, first, column);
    }
    for column in whole..width {
        block::<E, 1>(total, row, first, column);
    }
}
