//! Sparse all-reduce on the device: coalesce, exchange counts, move the rows, merge. Only counts reach the host.
//!
//! Rows are summed in the order of their entries and then of the ranks, so the result has the CPU's bits.

mod coalesce;
mod strategies;

use bucketline_collectives::{Call, Channel, Coalesced, Error, Result, SparseStrategy};
use bucketline_kernels::{DType, Op};

use self::strategies::Job;
use crate::driver::{DeviceSlice, Event, Flag, Stream};
use crate::kernels::sort::KEY;
use crate::kernels::sparse::{RowSum, Rows, indices_from_keys};
use crate::{Gpu, Stretch};

/// A sparse tensor in PyTorch's coordinate format. Indices may repeat and come in any order.
#[derive(Clone)]
pub struct DeviceCoo {
    /// The type of the values.
    pub dtype: DType,
    /// The sparse dimensions, then the dense ones.
    pub shape: Vec<usize>,
    /// How many leading dimensions are sparse.
    pub sparse_dims: usize,
    /// The number of entries.
    pub count: usize,
    /// `sparse_dims` runs of `count` 64-bit indices, and `count` rows; none if there is no entry.
    pub parts: Option<(DeviceSlice, DeviceSlice)>,
}

impl DeviceCoo {
    /// The part of a rank that touched no row.
    pub fn empty(dtype: DType, shape: &[usize]) -> Self {
        Self { dtype, shape: shape.to_vec(), sparse_dims: shape.len().min(1), count: 0, parts: None }
    }
}

/// This rank's part in the reduction of one tensor.
pub struct DeviceTable<'a> {
    /// For errors.
    pub name: &'a str,
    /// Its entries.
    pub entries: &'a DeviceCoo,
    /// They are multiplied by this.
    pub weight: f64,
    /// Is set if their values are not finite.
    pub overflow: Option<Flag>,
}

/// A reduced sparse tensor: coalesced, with exactly the rows that some rank touched.
pub struct DeviceRows {
    rows: Rows,
    done: Event,
    /// The lengths of the sparse dimensions.
    pub sparse_shape: Vec<usize>,
    /// How the rows travelled.
    pub strategy: SparseStrategy,
    /// The bytes that went from this rank to others.
    pub bytes_sent: u64,
}

impl DeviceRows {
    /// The number of rows.
    pub fn count(&self) -> usize {
        self.rows.count()
    }

    /// Queues the writing of the tensor's parts, on their stream.
    pub fn deliver(self, indices: &DeviceSlice, values: &DeviceSlice) -> Result<()> {
        let Self { mut rows, done, sparse_shape, .. } = self;
        if indices.bytes() != sparse_shape.len() * rows.count() * KEY || values.bytes() != rows.values.span().len() {
            return Err(Error::Internal("a sparse result does not fit its tensor".into()));
        }
        let stream = Stream::of_trainer(rows.keys.stream().context, values.stream())?;
        rows.move_to(&stream, &done)?;
        indices_from_keys(&stream, &sparse_shape, rows.keys.span(), indices.span())?;
        stream.copy(rows.values.span(), values.span())
    }
}

impl Gpu {
    /// Sums or averages several sparse tensors. With no `strategy`, one is chosen from
    /// the exchanged counts. The host waits for the device, as it needs those. Also returns when the rows travelled.
    pub fn all_reduce_sparse(
        &self,
        (channel, call): (&mut Channel, Call<'_>),
        (op, strategy): (Op, Option<SparseStrategy>),
        tables: &[DeviceTable<'_>],
    ) -> Result<(Vec<DeviceRows>, Stretch)> {
        let coalesced = tables.iter().map(|table| self.coalesce_own(table)).collect::<Result<Vec<_>>>();
        let coalesced = coalesced.map_err(|error| channel.fail(error))?;
        let claim = |(DeviceTable { name, entries: table, .. }, own): (&DeviceTable<'_>, &Result<Rows, String>)| {
            let count = own.as_ref().map(Rows::count).map_err(|fault| format!("{name}: {fault}"));
            Coalesced::elsewhere(table.dtype, &table.shape, table.sparse_dims, count)
        };
        let claims: Vec<Coalesced> = tables.iter().zip(&coalesced).map(claim).collect();
        let (chosen, censuses) = channel.exchange_counts(call, op, &claims)?;
        let strategy = strategy.unwrap_or(chosen);

        let reduce = || -> Result<_> {
            let (start, mut results) = (self.stream.timed_mark()?, Vec::new());
            for ((DeviceTable { entries: table, .. }, own), census) in
                tables.iter().zip(coalesced.into_iter().flatten()).zip(censuses)
            {
                let (real, width) =
                    (table.dtype.real(), table.shape[census.sparse_shape.len()..].iter().product::<usize>());
                let divisor = if let Op::Mean(ranks) = op { ranks.get() as usize } else { 1 };
                let width = width * table.dtype.size() / real.size();
                let sum = RowSum { width, from: real.accumulator(), to: real, divisor, overflow: None };
                let mut job = Job { gpu: self, channel: &mut *channel, call, census: &census, sum, bytes_sent: 0 };
                let rows = job.reduce(strategy, own)?;
                let (bytes_sent, done) = (job.bytes_sent, self.stream.mark()?);
                results.push(DeviceRows { rows, done, sparse_shape: census.sparse_shape, strategy, bytes_sent });
            }
            Ok((results, Stretch { start, end: self.stream.timed_mark()? }))
        };
        reduce().map_err(|error| channel.fail(error))
    }
}
