//! Sparse tensors as sorted rows.
//!
//! A *row* is the block of dense dimensions under one index, and its *key* is that index counted through the sparse
//! dimensions in row-major order.

mod coalesce;
mod merge;
mod sort;
mod table;

use std::ops::Range;

pub use coalesce::{Coo, Sorted, checked_row_bytes};
pub use merge::RowFormat;
pub use table::Table;

use crate::{Buffer, Unsupported};

/// A sparse tensor that cannot be reduced.
#[derive(Clone, Debug, thiserror::Error)]
pub enum SparseError {
    /// An index lies outside the table.
    #[error("index {index} is out of range for dimension {dimension} of size {length}")]
    OutOfRange {
        /// The index.
        index: i64,
        /// The sparse dimension that it is for.
        dimension: usize,
        /// That dimension's length.
        length: usize,
    },
    /// The indices, the values and the shape do not fit together.
    #[error("its indices and values do not fit a tensor of shape {0:?}")]
    Malformed(Vec<usize>),
    /// Only sums and means are defined.
    #[error("{0} when sparse")]
    Unsupported(#[from] Unsupported),
}

/// Rows with ascending, distinct keys.
#[derive(Debug, Default)]
pub struct Rows {
    /// The keys.
    pub keys: Vec<u64>,
    /// One row of values for each key.
    pub values: Buffer,
}

/// Borrowed [`Rows`].
#[derive(Clone, Copy, Debug, Default)]
pub struct RowsRef<'a> {
    /// The keys.
    pub keys: &'a [u64],
    /// One row of values for each key.
    pub values: &'a [u8],
}

impl Rows {
    /// Room for `count` rows of `row_bytes` each, with any contents.
    pub fn room(count: usize, row_bytes: usize) -> Self {
        Self { keys: vec![0; count], values: Buffer::scratch(count * row_bytes) }
    }

    /// Borrows all rows.
    pub fn view(&self) -> RowsRef<'_> {
        RowsRef { keys: &self.keys, values: &self.values }
    }

    /// Borrows the rows at these positions.
    pub fn slice(&self, Range { start, end }: Range<usize>) -> RowsRef<'_> {
        let row_bytes = self.values.len().checked_div(self.keys.len()).unwrap_or(0);
        RowsRef { keys: &self.keys[start..end], values: &self.values[start * row_bytes..end * row_bytes] }
    }
}

const LANES: usize = 16;
