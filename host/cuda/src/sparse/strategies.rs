//! The three ways for rows to travel. Each ends with the host having seen its collectives finish, so an aborted one
//! is an error and never a result.

use bucketline_collectives::{Call, Channel, Error, Result, SparseStrategy, TableCounts};
use bucketline_kernels::{DType, Op};

use super::coalesce::key_limit;
use crate::Gpu;
use crate::driver::{Memory, Span};
use crate::gpu::Turn;
use crate::kernels::sort::{KEY, MAX_ENTRIES, POSITION, choose};
use crate::kernels::sparse::{RowSum, Rows, find_cuts, scatter_rows, sum_rows};
use crate::nccl::Arithmetic;

/// One table on its way, on the communication stream.
pub struct Job<'a> {
    pub gpu: &'a Gpu,
    pub channel: &'a mut Channel,
    pub call: Call<'a>,
    pub census: &'a TableCounts,
    /// The last sum, from the accumulator type to the tensor's.
    pub sum: RowSum<'a>,
    pub bytes_sent: u64,
}

/// The keys and the values of `rows`, each cut into parts of `counts` rows.
fn cut<'a>(rows: &'a Rows, counts: &[usize], row_bytes: usize) -> [Vec<Span<'a>>; 2] {
    [(&rows.keys, KEY), (&rows.values, row_bytes)]
        .map(|(memory, each)| memory.span().cut(counts.iter().map(|count| count * each)))
}

impl Job<'_> {
    pub fn reduce(&mut self, strategy: SparseStrategy, own: Rows) -> Result<Rows> {
        match strategy {
            SparseStrategy::AllGather => {
                let all = self.gather(own, &self.census.counts, self.wide_row_bytes())?;
                self.merge(&all)
            }
            SparseStrategy::ByOwner => self.by_owner(&own),
            SparseStrategy::Dense => self.dense(&own),
        }
    }

    fn wide_row_bytes(&self) -> usize {
        self.sum.width * self.sum.from.size()
    }

    /// The number of rows in the whole table.
    fn length(&self) -> usize {
        key_limit(&self.census.sparse_shape)
    }

    fn collective(&self, work: impl FnOnce(&Turn<'_>) -> Result<()>) -> Result<()> {
        self.gpu.collective(self.call.name, &self.gpu.stream, (), work)?;
        self.gpu.confirm(self.call.name)
    }

    fn merge(&self, rows: &Rows) -> Result<Rows> {
        self.gpu.coalesce(&self.gpu.stream, self.sum, rows.keys.span(), self.length(), rows.values.span())
    }

    /// Every rank's rows, end to end in rank order. Each travels at its true length.
    fn gather(&mut self, own: Rows, counts: &[usize], row_bytes: usize) -> Result<Rows> {
        let gpu = self.gpu;
        let all = Rows::new(&gpu.stream, counts.iter().sum(), row_bytes)?;
        let [keys, values] = cut(&all, counts, row_bytes);
        self.collective(|turn| {
            turn.group(|calls| {
                calls.all_gather(own.keys.span(), &keys).and_then(|()| calls.all_gather(own.values.span(), &values))
            })
        })?;
        self.bytes_sent += (own.count() * (KEY + row_bytes) * (gpu.size - 1)) as u64;
        Ok(all)
    }

    /// Each rank merges an equal range of keys, and then all gather.
    fn by_owner(&mut self, own: &Rows) -> Result<Rows> {
        let (gpu, row_bytes) = (self.gpu, self.wide_row_bytes());
        let cuts = find_cuts(&gpu.stream, own.keys.span(), self.length().div_ceil(gpu.size), gpu.size + 1)?;
        let sent: Vec<usize> =
            gpu.read::<u64>(&gpu.stream, cuts.span())?.windows(2).map(|pair| (pair[1] - pair[0]) as usize).collect();
        let received: Vec<usize> =
            self.channel.gather_messages(self.call, &sent)?.iter().map(|of_rank| of_rank[gpu.rank]).collect();
        let owned = Rows::new(&gpu.stream, received.iter().sum(), row_bytes)?;
        let (inputs, outputs) = (cut(own, &sent, row_bytes), cut(&owned, &received, row_bytes));
        self.collective(|turn| {
            turn.group(|calls| {
                inputs.iter().zip(&outputs).try_for_each(|(inputs, outputs)| calls.all_to_all(inputs, outputs))
            })
        })?;
        self.bytes_sent += ((own.count() - sent[gpu.rank]) * (KEY + row_bytes)) as u64;

        let merged = self.merge(&owned)?;
        let counts = self.channel.gather_messages(self.call, &merged.count())?;
        let all = self.gather(merged, &counts, self.sum.width * self.sum.to.size())?;
        gpu.wait_for_all()?;
        Ok(all)
    }

    /// The whole table is summed, with marks for the touched rows.
    fn dense(&mut self, own: &Rows) -> Result<Rows> {
        let (gpu, stream, row_bytes, length) = (self.gpu, &self.gpu.stream, self.wide_row_bytes(), self.length());
        let too_long =
            || Error::Invalid(format!("{}: a table of {length} rows is too long to go dense", self.call.name));
        let table_bytes = length.checked_mul(row_bytes).filter(|_| length <= MAX_ENTRIES).ok_or_else(too_long)?;
        let table = Memory::zeroed(stream, gpu.in_equal_shares(table_bytes))?;
        let marks = Memory::zeroed(stream, length * POSITION)?;
        scatter_rows(stream, own, row_bytes, table.span(), marks.span())?;
        self.collective(|turn| {
            turn.group(|calls| calls.all_reduce(Arithmetic::new(Op::Max, DType::U32)?, marks.span()))?;
            gpu.sum_in_order(turn, self.sum.from, table.span(), 1)
        })?;
        self.bytes_sent += gpu.all_reduce_traffic(table.span().len() + marks.span().len());
        let touched = choose(stream, marks.span())?;
        sum_rows(stream, self.sum, None, table.span(), (&touched, gpu.count_of(stream, &touched)?))
    }
}
