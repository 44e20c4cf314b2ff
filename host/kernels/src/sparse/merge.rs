//! Sums the coalesced rows of several ranks.

use super::sort::union;
use super::{LANES, Rows, RowsRef, SparseError};
use crate::dispatch::dispatch;
use crate::element::{Element, Number, load, store};
use crate::kernel::Kernel;
use crate::prefetch::prefetch;
use crate::reduce::finish;
use crate::{Buffer, DType, Op, Unsupported};

/// The result's memory is fetched this far ahead of the row that is written.
const BYTES_AHEAD: usize = 4096;

/// What a table's rows hold, and how the ranks' rows are combined.
#[derive(Clone, Copy, Debug)]
pub struct RowFormat {
    /// The type of the result.
    pub dtype: DType,
    /// The elements in a row.
    pub width: usize,
    /// The sums are divided by this.
    pub divisor: u32,
}

impl RowFormat {
    /// Rows of `width` elements of `dtype`, combined by `op`: a sum, or a mean of floats.
    pub fn new(dtype: DType, width: usize, op: Op) -> Result<Self, SparseError> {
        match op {
            Op::Sum if dtype != DType::Bool => Ok(Self { dtype, width, divisor: 1 }),
            Op::Mean(count) if dtype.is_float() => Ok(Self { dtype, width, divisor: count.get() }),
            _ => Err(Unsupported { op, dtype }.into()),
        }
    }

    /// The format whose merge leaves coalesced rows, neither divided nor rounded, for a later merge in this one.
    pub fn for_subtotals(self) -> Self {
        Self { dtype: self.dtype.accumulator(), divisor: 1, ..self }
    }

    /// The bytes in a row of the result.
    pub fn row_bytes(self) -> usize {
        self.width * self.dtype.size()
    }

    /// The bytes in a coalesced row, which is in the accumulator type.
    pub fn wide_row_bytes(self) -> usize {
        self.width * self.dtype.accumulator().size()
    }

    /// Sums coalesced `parts` in order, divides, and rounds. The result has each key that any part has.
    pub fn merge(self, parts: &[RowsRef<'_>]) -> Rows {
        let mut rows = self.room_for_merging(parts.iter().map(|part| part.keys));
        self.merge_into(parts, &rows.keys, &mut rows.values);
        rows
    }

    /// The keys of a merge of parts with these `keys`, and room for its values.
    pub fn room_for_merging<'a>(self, keys: impl Iterator<Item = &'a [u64]>) -> Rows {
        let keys = union(&keys.collect::<Vec<_>>()).into_owned();
        Rows { values: Buffer::scratch(keys.len() * self.row_bytes()), keys }
    }

    /// Writes the `values` of a merge, given its `keys`.
    pub fn merge_into(self, parts: &[RowsRef<'_>], keys: &[u64], values: &mut [u8]) {
        dispatch(self.dtype, Merge { format: self, parts, keys, values });
    }
}

struct Merge<'a> {
    format: RowFormat,
    parts: &'a [RowsRef<'a>],
    keys: &'a [u64],
    values: &'a mut [u8],
}

impl Kernel for Merge<'_> {
    type Output = ();

    #[inline(always)]
    fn run<E: Element>(self) {
        let row_bytes = self.format.row_bytes();
        let width = row_bytes / size_of::<E>();
        let mut cursors = vec![0; self.parts.len()];
        let mut sources = vec![(&[][..], 0); self.parts.len()];
        for (row, key) in self.keys.iter().enumerate() {
            prefetch(
                self.values.get(row * row_bytes + BYTES_AHEAD..(row + 1) * row_bytes + BYTES_AHEAD).unwrap_or(&[]),
            );
            let mut found = 0;
            // Without a branch, since no processor can guess which parts have a key.
            for (part, cursor) in self.parts.iter().zip(&mut cursors) {
                let has_key = usize::from(part.keys.get(*cursor) == Some(key));
                sources[found] = (part.values, *cursor * width);
                found += has_key;
                *cursor += has_key;
            }
            let (divisor, out) = (self.format.divisor, &mut self.values[row * row_bytes..][..row_bytes]);
            // Most rows come from one or two parts, and a loop of known length is unrolled.
            match sources[..found] {
                [one] => sum_rows::<E>(&[one], divisor, out),
                [one, other] => sum_rows::<E>(&[one, other], divisor, out),
                ref all => sum_rows::<E>(all, divisor, out),
            }
        }
    }
}

/// Sums the coalesced rows that start at the element positions in `sources`, in order, and finishes them into `out`.
#[inline(always)]
fn sum_rows<E: Element>(sources: &[(&[u8], usize)], divisor: u32, out: &mut [u8]) {
    #[inline(always)]
    fn block<E: Element, const N: usize>(sources: &[(&[u8], usize)], divisor: u32, out: &mut [u8], column: usize) {
        let mut total = [E::Wide::NOTHING; N];
        for &(values, start) in sources {
            let next = load::<E::Wide, N>(values, start + column);
            for lane in 0..N {
                total[lane] = total[lane].plus(next[lane]);
            }
        }
        store(out, column, &finish::<E, N>(total, divisor));
    }

    let width = out.len() / size_of::<E>();
    let whole = width - width % LANES;
    for column in (0..whole).step_by(LANES) {
        block::<E, LANES>(sources, divisor, out, column);
    }
    for column in whole..width {
        block::<E, 1>(sources, divisor, out, column);
    }
}
