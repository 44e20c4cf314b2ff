//! Sparse tensors on the CPU, before and after their reduction.

use std::cell::OnceCell;
use std::ops::Range;

use bucketline_core::SparseStrategy;
use bucketline_core::sparse::TableClaim;
use bucketline_kernels::{Buffer, Coo, DType, Rows, Sorted};

/// One rank's part of a sparse tensor, ready to be reduced.
pub struct Coalesced {
    pub(super) claim: TableClaim,
    pub(super) rows: Rows,
}

impl Coalesced {
    /// Copies and coalesces `tensor`. A fault in it is kept for the reduction, so that every rank raises it.
    pub fn new(name: &str, tensor: &Coo<'_>) -> Self {
        let (claim, sorted) = sort(name, tensor);
        Self { claim, rows: sorted.map(|sorted| sorted.sum()).unwrap_or_default() }
    }

    /// The part of a rank that touched no row.
    pub fn empty(dtype: DType, shape: &[usize]) -> Self {
        let claim = TableClaim { dtype, shape: shape.to_vec(), sparse_dims: shape.len().min(1), count: Ok(0) };
        Self { claim, rows: Rows::default() }
    }

    /// The sum of the squares of its values, which are of that `dtype`.
    pub fn squares(&self, dtype: DType) -> f64 {
        bucketline_kernels::sum_of_squares(dtype.real().accumulator(), &self.rows.values)
    }

    /// Multiplies its values, which are of that `dtype`, by `factor`.
    pub fn scale(&mut self, dtype: DType, factor: f64) {
        bucketline_kernels::scale_and_check(dtype.real().accumulator(), &mut self.rows.values, factor);
    }
}

/// The claim, and the entries unless it has a fault.
pub fn sort<'a>(name: &str, tensor: &Coo<'a>) -> (TableClaim, Option<Sorted<'a>>) {
    let (Coo { dtype, shape, sparse_dims, .. }, sorted) = (*tensor, tensor.sort());
    let count = sorted.as_ref().map(|sorted| sorted.keys.len()).map_err(|fault| format!("{name}: {fault}"));
    (TableClaim { dtype, shape: shape.to_vec(), sparse_dims, count }, sorted.ok())
}

/// A reduced sparse tensor: coalesced, with exactly the rows that some rank touched.
pub struct SparseTensor {
    /// How many leading dimensions are sparse.
    pub sparse_dims: usize,
    /// The number of rows.
    pub count: usize,
    /// `sparse_dims` runs of `count` 64-bit indices.
    pub indices: Buffer,
    /// `count` rows.
    pub values: Buffer,
    /// How the rows travelled.
    pub strategy: SparseStrategy,
}

/// This rank's coalesced rows of a table.
#[derive(Clone, Copy)]
pub enum OwnRows<'a> {
    Summed(&'a Rows),
    /// Still in the caller's tensor, with a place for their sums. Summing them straight into a slot saves two passes
    /// over memory.
    Unsummed(&'a Sorted<'a>, &'a OnceCell<Rows>),
}

impl<'a> OwnRows<'a> {
    pub fn keys(self) -> &'a [u64] {
        match self {
            Self::Summed(rows) => &rows.keys,
            Self::Unsummed(sorted, _) => &sorted.keys,
        }
    }

    pub fn rows(self) -> &'a Rows {
        match self {
            Self::Summed(rows) => rows,
            Self::Unsummed(sorted, rows) => rows.get_or_init(|| sorted.sum()),
        }
    }

    /// Fills `values` with those of the rows at these `positions`.
    pub fn write(self, positions: Range<usize>, values: &mut [u8]) {
        match self {
            Self::Summed(rows) => values.copy_from_slice(rows.slice(positions).values),
            Self::Unsummed(sorted, _) => sorted.sum_into(positions, values),
        }
    }
}
