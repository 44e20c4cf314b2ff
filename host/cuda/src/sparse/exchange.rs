//! Moves coalesced rows between the devices, and merges them.
//!
//! The host sees every collective here finish, so an aborted one is an error and never a result.

use bucketline_collectives::{Error, Result};
use bucketline_core::sparse::AgreedTable;
use bucketline_kernels::compress::{Chain, Dither, Operand, Packing};
use bucketline_kernels::{DType, Op};

use super::tensors::DeviceRows;
use crate::driver::{Event, Memory, Span};
use crate::gpu::{Gpu, Interval, NcclScope};
use crate::kernels::chain;
use crate::kernels::sort::{KEY, MAX_ENTRIES, POSITION, choose};
use crate::kernels::sparse::{KeyedRows, Lookup, RowSum, look_up, scatter_rows, sum_rows};
use crate::nccl::Arithmetic;

/// The work of one sparse all-reduce on the communication stream. All ranks must move rows in the same order.
pub struct RowExchange<'a> {
    /// The device.
    pub gpu: &'a Gpu,
    name: &'a str,
    start: Event,
    /// The bytes that have gone from this rank to others.
    pub bytes_sent: u64,
}

/// The keys and the values of `rows`, each cut into parts of `counts` rows.
fn cut<'a>(rows: &'a KeyedRows, counts: &[usize], row_bytes: usize) -> [Vec<Span<'a>>; 2] {
    [(&rows.keys, KEY), (&rows.values, row_bytes)]
        .map(|(memory, each)| memory.span().cut(counts.iter().map(|count| count * each)))
}

/// The last sum, from the accumulator type to the tensor's.
fn final_sum(table: &AgreedTable) -> RowSum<'static> {
    let real = table.format.dtype.real();
    let (width, divisor) = (table.format.row_bytes() / real.size(), table.format.divisor as usize);
    RowSum { width, from: real.accumulator(), to: real, divisor, overflow: None }
}

impl<'a> RowExchange<'a> {
    /// `name` is what errors call the collective.
    pub fn begin(gpu: &'a Gpu, name: &'a str) -> Result<Self> {
        Ok(Self { gpu, name, start: gpu.stream.timed_mark()?, bytes_sent: 0 })
    }

    /// From its beginning to the end of the work so far.
    pub fn interval(&self) -> Result<Interval> {
        Ok(Interval { start: self.start.clone(), end: self.gpu.stream.timed_mark()? })
    }

    /// The keys at `positions`, or 0 where there is none.
    pub fn keys_at(&self, rows: &KeyedRows, positions: &[usize]) -> Result<Vec<u64>> {
        self.look_up(Lookup::KeyAt, rows, &positions.iter().map(|&position| position as u64).collect::<Vec<_>>())
    }

    /// For each of `keys`, how many rows have a lower one.
    pub fn count_below(&self, rows: &KeyedRows, keys: &[u64]) -> Result<Vec<usize>> {
        Ok(self.look_up(Lookup::CountBelow, rows, keys)?.into_iter().map(|count| count as usize).collect())
    }

    /// Every rank's rows, end to end in rank order. Each rank's travel at their true length.
    pub fn all_gather(&mut self, own: KeyedRows, counts: &[usize], row_bytes: usize) -> Result<KeyedRows> {
        let all = KeyedRows::new(&self.gpu.stream, counts.iter().sum(), row_bytes)?;
        let [keys, values] = cut(&all, counts, row_bytes);
        self.collective(|scope| {
            scope.group(|calls| {
                calls.all_gather(own.keys.span(), &keys).and_then(|()| calls.all_gather(own.values.span(), &values))
            })
        })?;
        self.bytes_sent += (own.count() * (KEY + row_bytes) * (self.gpu.size - 1)) as u64;
        Ok(all)
    }

    /// The same with the values packed on the way. This rank's own are unpacked too, so that all have the same.
    pub fn all_gather_packed(&mut self, own: KeyedRows, table: &AgreedTable, packing: Packing) -> Result<KeyedRows> {
        let (stream, row_bytes) = (&self.gpu.stream, table.format.wide_row_bytes());
        let wide = table.format.dtype.real().accumulator();
        let lengths = table.counts.iter().map(|count| count * row_bytes / wide.size());
        let chain = Chain::stored(own.values.span(), wide, own.values.span().len() / wide.size());
        let sent = chain::pack(stream, &chain, packing, Dither::default())?;
        let received = Memory::new(stream, lengths.clone().map(|len| packing.bytes(len)).sum())?;
        let parts = received.span().cut(lengths.clone().map(|len| packing.bytes(len)));
        let all = KeyedRows::new(stream, table.counts.iter().sum(), row_bytes)?;
        let [keys, values] = cut(&all, &table.counts, row_bytes);
        self.collective(|scope| {
            scope.group(|calls| {
                calls.all_gather(own.keys.span(), &keys).and_then(|()| calls.all_gather(sent.span(), &parts))
            })
        })?;
        for ((part, values), len) in parts.into_iter().zip(values).zip(lengths) {
            chain::store(stream, &Chain::new(len, Operand::packed(part, packing)), Some((wide, values)), None)?;
        }
        self.bytes_sent += ((own.keys.span().len() + sent.span().len()) * (self.gpu.size - 1)) as u64;
        Ok(all)
    }

    /// Sends each rank the next `sent[rank]` rows. Returns the `received[rank]` rows of each, end to end.
    pub fn all_to_all(
        &mut self,
        own: KeyedRows,
        sent: &[usize],
        received: &[usize],
        row_bytes: usize,
    ) -> Result<KeyedRows> {
        let all = KeyedRows::new(&self.gpu.stream, received.iter().sum(), row_bytes)?;
        let (inputs, outputs) = (cut(&own, sent, row_bytes), cut(&all, received, row_bytes));
        self.collective(|scope| {
            scope.group(|calls| {
                inputs.iter().zip(&outputs).try_for_each(|(inputs, outputs)| calls.all_to_all(inputs, outputs))
            })
        })?;
        self.bytes_sent += ((own.count() - sent[self.gpu.rank]) * (KEY + row_bytes)) as u64;
        Ok(all)
    }

    /// Sums the rows of each key in their order, divides, and rounds.
    pub fn merge(&self, table: &AgreedTable, rows: &KeyedRows) -> Result<KeyedRows> {
        self.gpu.coalesce(&self.gpu.stream, final_sum(table), rows.keys.span(), table.length(), rows.values.span())
    }

    /// Sums the whole table over the ranks, with marks for the touched rows, and returns those divided and rounded.
    pub fn sum_whole_table(&mut self, table: &AgreedTable, own: &KeyedRows) -> Result<KeyedRows> {
        let (gpu, stream, sum) = (self.gpu, &self.gpu.stream, final_sum(table));
        let (row_bytes, length) = (table.format.wide_row_bytes(), table.length());
        let too_long = || Error::Invalid(format!("{}: a table of {length} rows is too long to go dense", self.name));
        let table_bytes = length.checked_mul(row_bytes).filter(|_| length <= MAX_ENTRIES).ok_or_else(too_long)?;
        let values = Memory::zeroed(stream, gpu.in_equal_shares(table_bytes))?;
        let marks = Memory::zeroed(stream, length * POSITION)?;
        scatter_rows(stream, own, row_bytes, values.span(), marks.span())?;
        self.collective(|scope| {
            scope.group(|calls| calls.all_reduce(Arithmetic::new(Op::Max, DType::U32)?, marks.span()))?;
            gpu.sum_in_order(scope, sum.from, values.span(), 1)
        })?;
        self.bytes_sent += gpu.all_reduce_traffic(values.span().len() + marks.span().len());
        let touched = choose(stream, marks.span())?;
        sum_rows(stream, sum, None, values.span(), (&touched, gpu.count_of(stream, &touched)?))
    }

    /// Makes the reduced `rows` of `table` ready for the trainer.
    pub fn result(&self, table: AgreedTable, rows: KeyedRows) -> Result<DeviceRows> {
        Ok(DeviceRows { rows, done: self.gpu.stream.mark()?, sparse_shape: table.sparse_shape })
    }

    fn look_up(&self, lookup: Lookup, rows: &KeyedRows, queries: &[u64]) -> Result<Vec<u64>> {
        self.gpu.read(&self.gpu.stream, look_up(&self.gpu.stream, lookup, rows.keys.span(), queries)?.span())
    }

    fn collective(&self, work: impl FnOnce(&NcclScope<'_>) -> Result<()>) -> Result<()> {
        self.gpu.collective(self.name, &self.gpu.stream, (), work)?;
        self.gpu.confirm(self.name)
    }
}
