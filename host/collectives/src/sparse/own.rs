//! This rank's rows of a table.

use std::cell::OnceCell;
use std::ops::Range;

use bucketline_kernels::{Rows, Sorted};

/// Coalesced rows, whose values may be summed only when they are asked for.
pub trait Own {
    fn keys(&self) -> &[u64];

    fn rows(&self) -> &Rows;

    /// Fills `values` with those of the `rows` at these positions.
    fn write(&self, rows: Range<usize>, values: &mut [u8]);
}

impl Own for Rows {
    fn keys(&self) -> &[u64] {
        &self.keys
    }

    fn rows(&self) -> &Rows {
        self
    }

    fn write(&self, rows: Range<usize>, values: &mut [u8]) {
        let row_bytes = values.len().checked_div(rows.len()).unwrap_or(0);
        values.copy_from_slice(&self.values[rows.start * row_bytes..rows.end * row_bytes]);
    }
}

/// Rows that are still in the caller's tensor. Summing them straight into a slot saves two passes over memory.
pub struct Unsummed<'a> {
    sorted: Sorted<'a>,
    rows: OnceCell<Rows>,
}

impl<'a> From<Sorted<'a>> for Unsummed<'a> {
    fn from(sorted: Sorted<'a>) -> Self {
        Self { sorted, rows: OnceCell::new() }
    }
}

impl Own for Unsummed<'_> {
    fn keys(&self) -> &[u64] {
        &self.sorted.keys
    }

    fn rows(&self) -> &Rows {
        self.rows.get_or_init(|| self.sorted.sum())
    }

    fn write(&self, rows: Range<usize>, values: &mut [u8]) {
        self.sorted.sum_into(rows, values);
    }
}
