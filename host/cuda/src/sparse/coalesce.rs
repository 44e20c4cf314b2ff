//! From entries in any order to rows with ascending, distinct keys.

use bucketline_collectives::{Error, Result};
use bucketline_kernels::checked_row_bytes;

use super::tensors::{DeviceCoo, DeviceTable};
use crate::driver::{Flag, Memory, Span, Stream};
use crate::gpu::Gpu;
use crate::kernels::dense::{Change, Piece, move_values};
use crate::kernels::sort::{Chosen, KEY, MAX_ENTRIES, sort};
use crate::kernels::sparse::{KeyedRows, RowSum, keys_from_indices, sum_rows};

/// The number of rows in a whole table with these sparse dimensions.
fn key_limit(lengths: &[usize]) -> usize {
    lengths.iter().fold(1, |rows, &length| rows.saturating_mul(length))
}

impl Gpu {
    /// This rank's rows in the accumulator type, handed to the communication stream; or else what is wrong with
    /// `table`, which all ranks are to hear of.
    pub fn coalesce_table(&self, table: &DeviceTable<'_>) -> Result<Result<KeyedRows, String>> {
        let DeviceCoo { dtype, ref shape, sparse_dims, count, ref parts } = *table.entries;
        let Some((indices, values)) = parts.as_ref().filter(|_| count > 0) else {
            return KeyedRows::new(&self.stream, 0, 0).map(Ok);
        };
        let row_bytes = checked_row_bytes(dtype, (shape, sparse_dims), count, [indices.bytes(), values.bytes()]);
        let Some(row_bytes) = row_bytes.filter(|_| dtype.is_float() && count <= MAX_ENTRIES) else {
            return Ok(Err(format!("it is not a float tensor of shape {shape:?} with at most {MAX_ENTRIES} entries")));
        };

        let (stream, fault, real) = (self.trainer(values.stream())?, Flag::new(self.stream.context)?, dtype.real());
        let keys = Memory::new(&stream, count * KEY)?;
        keys_from_indices(&stream, &shape[..sparse_dims], indices.span(), keys.span(), &fault)?;
        let sum = RowSum {
            width: row_bytes / real.size(),
            from: real,
            to: real.accumulator(),
            divisor: 1,
            overflow: table.overflow.as_ref(),
        };
        let mut rows = self.coalesce(&stream, sum, keys.span(), key_limit(&shape[..sparse_dims]), values.span())?;
        if fault.is_set() {
            return Ok(Err(format!("an index is out of range for the dimensions {:?}", &shape[..sparse_dims])));
        }
        if table.weight != 1.0 {
            let values = rows.values.span();
            move_values(&stream, Change::scaling(real.accumulator(), table.weight), &[Piece::new(values, values)])?;
        }
        rows.move_to(&self.stream, &stream.mark()?)?;
        Ok(Ok(rows))
    }

    /// Sums the `values` of each of `keys` in their order. The host waits for the sort, to learn the number of rows.
    pub(super) fn coalesce(
        &self,
        stream: &Stream,
        sum: RowSum<'_>,
        keys: Span<'_>,
        key_limit: usize,
        values: Span<'_>,
    ) -> Result<KeyedRows> {
        if keys.len() / KEY > MAX_ENTRIES {
            return Err(Error::Invalid(format!("the ranks' sparse tensors have more than {MAX_ENTRIES} rows in all")));
        }
        let sorted = sort(stream, keys, key_limit)?;
        let starts = sorted.starts(stream)?;
        sum_rows(stream, sum, Some(&sorted), values, (&starts, self.count_of(stream, &starts)?))
    }

    pub(super) fn count_of(&self, stream: &Stream, chosen: &Chosen) -> Result<usize> {
        Ok(self.read::<u32>(stream, chosen.count.span())?[0] as usize)
    }
}
