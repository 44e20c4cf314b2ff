//! Launches the kernels of kernels/sparse.cu.

use bucketline_collectives::{Error, Result};
use bucketline_kernels::DType;

use super::dense::GROUP_BYTES;
use super::sort::{Chosen, KEY, POSITION, Sorted};
use super::{address_of, blocks_for, launch, type_name};
use crate::driver::{Event, Flag, Memory, Span, Stream};

const MAX_DIMS: usize = 64;
const MAX_QUERIES: usize = 124;

/// Writes the keys of `indices`, and sets `fault` if an index is not below its dimension's length.
pub fn keys_from_indices(
    stream: &Stream,
    lengths: &[usize],
    indices: Span<'_>,
    keys: Span<'_>,
    fault: &Flag,
) -> Result<()> {
    convert_keys(stream, "keys_from_indices", lengths, (indices, keys), Some(fault))
}

pub fn indices_from_keys(stream: &Stream, lengths: &[usize], keys: Span<'_>, indices: Span<'_>) -> Result<()> {
    convert_keys(stream, "indices_from_keys", lengths, (indices, keys), None)
}

fn convert_keys(
    stream: &Stream,
    name: &str,
    lengths: &[usize],
    (indices, keys): (Span<'_>, Span<'_>),
    fault: Option<&Flag>,
) -> Result<()> {
    if lengths.len() > MAX_DIMS || indices.len() != lengths.len() * keys.len() {
        return Err(Error::Invalid(format!("the indices do not fit sparse dimensions of {lengths:?}")));
    }
    let (count, mut arguments) = (keys.len() / KEY, [0; 5 + MAX_DIMS]);
    let head = [indices.address(), keys.address(), count as u64, address_of(fault), lengths.len() as u64];
    let words = head.into_iter().chain(lengths.iter().map(|&length| length as u64));
    arguments.iter_mut().zip(words).for_each(|(argument, word)| *argument = word);
    // SAFETY: the words are those of `KeyArgs`, and the spans' lengths were checked.
    unsafe { launch(stream, name, blocks_for(count), &arguments) }
}

/// How rows are summed.
#[derive(Clone, Copy)]
pub struct RowSum<'a> {
    /// The values in a row, a complex one counting as two.
    pub width: usize,
    pub from: DType,
    pub to: DType,
    pub divisor: usize,
    pub overflow: Option<&'a Flag>,
}

/// Rows on the device, with ascending and distinct keys.
pub struct KeyedRows {
    pub(crate) keys: Memory,
    pub(crate) values: Memory,
}

impl KeyedRows {
    pub(crate) fn new(stream: &Stream, count: usize, row_bytes: usize) -> Result<Self> {
        Ok(Self { keys: Memory::new(stream, count * KEY)?, values: Memory::new(stream, count * row_bytes)? })
    }

    /// Hands them to `stream`, once `last_use` has come.
    pub(crate) fn move_to(&mut self, stream: &Stream, last_use: &Event) -> Result<()> {
        self.keys.move_to(stream, last_use).and_then(|()| self.values.move_to(stream, last_use))
    }

    /// The number of rows.
    pub fn count(&self) -> usize {
        self.keys.span().len() / KEY
    }
}

/// Makes a row for each of the `count` `starts`: the sum of the `values` of one key in `sorted`, or without that, one
/// row of the table `values`.
pub fn sum_rows(
    stream: &Stream,
    sum: RowSum<'_>,
    sorted: Option<&Sorted>,
    values: Span<'_>,
    (starts, count): (&Chosen, usize),
) -> Result<KeyedRows> {
    let RowSum { width, from, to, divisor, overflow } = sum;
    let entries = starts.positions.span().len() / POSITION;
    assert!(count <= entries && values.len() >= entries * width * from.size());
    let rows = KeyedRows::new(stream, count, width * to.size())?;
    let [keys, order] = sorted.map_or([0; 2], |sorted| [sorted.keys.address(), sorted.order.address()]);
    let columns_each =
        if width.is_multiple_of(4) && values.address().is_multiple_of(GROUP_BYTES as u64) { 4 } else { 1 };
    #[rustfmt::skip]
    let arguments = [
        keys, order, values.address(), entries as u64, starts.positions.address(), count as u64, width as u64,
        columns_each as u64, rows.keys.address(), rows.values.address(), address_of(overflow), (divisor as f64).to_bits(),
    ];
    let name = format!("sum_rows_{}_{}", type_name(from)?, type_name(to)?);
    // SAFETY: the words are those of `RowArgs`, every position is below `entries`, and the lengths were checked.
    unsafe { launch(stream, &name, blocks_for(count * (width / columns_each).max(1)), &arguments) }?;
    Ok(rows)
}

/// Puts `rows` into `table` and sets their `marks`. There must be a mark, and a row of the table, for every key.
pub fn scatter_rows(
    stream: &Stream,
    rows: &KeyedRows,
    row_bytes: usize,
    table: Span<'_>,
    marks: Span<'_>,
) -> Result<()> {
    let (count, words) = (rows.count(), row_bytes / size_of::<u32>());
    let arguments =
        [rows.keys.address(), rows.values.address(), count as u64, words as u64, table.address(), marks.address()];
    // SAFETY: the words are those of `ScatterArgs`, and keys were checked against the table's shape when they were
    // made.
    unsafe { launch(stream, "scatter_rows", blocks_for(count * words.max(1)), &arguments) }
}

/// What to find out about ascending keys.
#[derive(Clone, Copy)]
pub enum Lookup {
    /// The key at a position, or 0 if there is none.
    KeyAt,
    /// How many keys are below a key.
    CountBelow,
}

/// An answer of 8 bytes for each of the `queries`. They travel as kernel arguments, which saves a copy to the device.
pub fn look_up(stream: &Stream, lookup: Lookup, keys: Span<'_>, queries: &[u64]) -> Result<Memory> {
    let name = match lookup {
        Lookup::KeyAt => "key_at",
        Lookup::CountBelow => "count_below",
    };
    let answers = Memory::new(stream, size_of_val(queries))?;
    for (queries, answers) in queries.chunks(MAX_QUERIES).zip((answers.address()..).step_by(MAX_QUERIES * KEY)) {
        let mut arguments = [0; 4 + MAX_QUERIES];
        arguments[..4].copy_from_slice(&[keys.address(), (keys.len() / KEY) as u64, answers, queries.len() as u64]);
        arguments[4..][..queries.len()].copy_from_slice(queries);
        // SAFETY: the words are those of `LookupArgs`, and its counts come from the buffers.
        unsafe { launch(stream, name, blocks_for(queries.len()), &arguments) }?;
    }
    Ok(answers)
}
