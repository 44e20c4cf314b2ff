//! Coalesced rows laid out densely, so that a dense reduction can sum them.

use super::{RowFormat, Rows, RowsRef};
use crate::dispatch::dispatch;
use crate::element::{Element, Number};
use crate::kernel::Kernel;
use crate::{Buffer, DType};

/// Every row of a table in the accumulator type, and which of them were touched.
pub struct Table {
    format: RowFormat,
    /// The rows. Untouched ones hold the identity of addition, so adding them changes no bit.
    pub values: Buffer,
    /// One bit a row.
    pub touched: Vec<u8>,
}

impl Table {
    /// Spreads `rows`, whose keys are below `length`, over a table of that many rows.
    pub fn spread(format: RowFormat, length: usize, rows: RowsRef<'_>) -> Self {
        let row_bytes = format.wide_row_bytes();
        let mut values = Buffer::scratch(length * row_bytes);
        dispatch(format.dtype, FillWithNothing(&mut values));
        let mut touched = vec![0; length.div_ceil(8)];
        for (row, &key) in rows.keys.iter().enumerate() {
            let key = key as usize;
            values[key * row_bytes..][..row_bytes].copy_from_slice(&rows.values[row * row_bytes..][..row_bytes]);
            touched[key / 8] |= 1 << (key % 8);
        }
        Self { format, values, touched }
    }

    /// The type of [`Table::values`].
    pub fn dtype(&self) -> DType {
        self.format.dtype.accumulator()
    }

    /// The touched rows, divided and rounded.
    pub fn collect(mut self) -> Rows {
        let row_bytes = self.format.wide_row_bytes();
        let is_touched = |key: &u64| self.touched[(key / 8) as usize] & (1 << (key % 8)) != 0;
        let keys: Vec<u64> = (0..self.touched.len() as u64 * 8).filter(is_touched).collect();
        for (row, &key) in keys.iter().enumerate() {
            let start = key as usize * row_bytes;
            self.values.copy_within(start..start + row_bytes, row * row_bytes);
        }
        self.format.merge(&[RowsRef { keys: &keys, values: &self.values }])
    }
}

struct FillWithNothing<'a>(&'a mut Buffer);

impl Kernel for FillWithNothing<'_> {
    type Output = ();

    #[inline(always)]
    fn run<E: Element>(self) {
        bytemuck::cast_slice_mut(self.0).fill(E::Wide::NOTHING);
    }
}
