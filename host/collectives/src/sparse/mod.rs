//! Sparse all-reduce: coalesce locally, exchange shapes and counts, then move and merge the rows.

mod by_owner;
mod census;
mod dense;
mod elsewhere;
mod gather;
mod own;
mod pool;
mod windows;

pub use bucketline_core::SparseStrategy;
use bucketline_kernels::{Buffer, Coo, DType, Op, RowFormat, Rows, Sorted};

use self::census::{Agreed, Claim, Table};
pub use self::elsewhere::TableCounts;
use self::own::{Own, Unsummed};
use crate::{Call, Channel, Result};

/// One rank's part of a sparse tensor, ready to be reduced.
pub struct Coalesced {
    claim: Claim,
    rows: Rows,
}

impl Coalesced {
    /// Copies and coalesces `tensor`. A fault in it is kept for the reduction, so that every rank raises it.
    pub fn new(name: &str, tensor: &Coo<'_>) -> Self {
        let (claim, sorted) = sort(name, tensor);
        Self { claim, rows: sorted.map(|sorted| sorted.sum()).unwrap_or_default() }
    }

    /// The part of a rank that touched no row.
    pub fn empty(dtype: DType, shape: &[usize]) -> Self {
        Self { claim: Claim::new(dtype, shape, shape.len().min(1), Ok(0)), rows: Rows::default() }
    }

    /// Multiplies its values, which are of that `dtype`, by `factor`.
    pub fn scale(&mut self, dtype: DType, factor: f64) {
        bucketline_kernels::scale_and_check(dtype.real().accumulator(), &mut self.rows.values, factor);
    }

    fn table(&self) -> Table<'_> {
        (&self.claim, &self.rows)
    }
}

/// The claim, and the entries unless it has a fault.
fn sort<'a>(name: &str, tensor: &Coo<'a>) -> (Claim, Option<Sorted<'a>>) {
    let sorted = tensor.sort();
    let count = sorted.as_ref().map(|sorted| sorted.keys.len()).map_err(|fault| format!("{name}: {fault}"));
    (Claim::new(tensor.dtype, tensor.shape, tensor.sparse_dims, count), sorted.ok())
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

/// A table on its way through a strategy.
struct Job<'a> {
    own: &'a dyn Own,
    format: RowFormat,
    agreed: Agreed,
}

impl Job<'_> {
    /// The bytes of a coalesced row with its key.
    fn keyed_row_bytes(&self) -> usize {
        size_of::<u64>() + self.format.wide_row_bytes()
    }
}

impl Channel {
    /// Sums or averages several sparse tensors at once. With no `strategy`, one is chosen from the exchanged counts.
    pub fn all_reduce_sparse(
        &mut self,
        call: Call<'_>,
        op: Op,
        tables: &[&Coalesced],
        strategy: Option<SparseStrategy>,
    ) -> Result<Vec<SparseTensor>> {
        self.reduce_tables(call, op, &tables.iter().map(|table| table.table()).collect::<Vec<_>>(), strategy)
    }

    /// The same for one `tensor`, of which it needs no coalesced copy.
    pub fn all_reduce_coo(&mut self, call: Call<'_>, op: Op, tensor: &Coo<'_>) -> Result<SparseTensor> {
        let ((claim, sorted), no_rows) = (sort("the tensor", tensor), Rows::default());
        let unsummed = sorted.map(Unsummed::from);
        let own = unsummed.as_ref().map_or(&no_rows as &dyn Own, |unsummed| unsummed);
        self.reduce_tables(call, op, &[(&claim, own)], None).map(|mut results| results.remove(0))
    }

    fn reduce_tables(
        &mut self,
        call: Call<'_>,
        op: Op,
        tables: &[Table<'_>],
        strategy: Option<SparseStrategy>,
    ) -> Result<Vec<SparseTensor>> {
        self.begin(call, format_args!("{op} of {} sparse", tables.len()))?;
        let pooled;
        let mut jobs = census::take(self, call.name, op, tables)?;
        let holders = if self.spans_hosts() { self.hosts() } else { self.size() };
        if holders < self.size() {
            pooled = pool::merge_on_host(self, &jobs)?;
            pool::recount(self, &mut jobs, pooled.as_deref())?;
        }
        let strategy = strategy.unwrap_or_else(|| census::choose(&jobs, holders));
        let merged = match strategy {
            SparseStrategy::AllGather if windows::suit(self, &jobs) => windows::reduce(self, call, &jobs),
            SparseStrategy::AllGather => gather::reduce(self, call, &jobs),
            SparseStrategy::ByOwner => by_owner::reduce(self, call, &jobs),
            SparseStrategy::Dense => dense::reduce(self, call, &jobs),
        }?;
        let tensor = |(rows, job): (Rows, &Job<'_>)| SparseTensor {
            sparse_dims: job.agreed.sparse_shape.len(),
            count: rows.keys.len(),
            indices: rows.indices(&job.agreed.sparse_shape),
            values: rows.values,
            strategy,
        };
        Ok(merged.into_iter().zip(&jobs).map(tensor).collect())
    }
}
