//! Sparse all-reduce: coalesce locally, exchange shapes and counts, then move and merge the rows.

mod by_owner;
mod census;
mod dense;
mod elsewhere;
mod gather;
mod pool;
mod windows;

use bucketline_kernels::{Buffer, Coo, DType, Op, RowFormat, Rows};
use serde::{Deserialize, Serialize};

use self::census::{Agreed, Claim};
pub use self::elsewhere::Census;
use crate::{Call, Channel, Result};

/// How rows travel. All three give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SparseStrategy {
    /// Every rank gets every rank's rows and merges them all.
    AllGather,
    /// Each rank merges one range of keys, and then all gather. It wins when many ranks touch the same rows.
    ByOwner,
    /// The whole table is summed, with a mask of the touched rows. It wins when most are touched.
    Dense,
}

/// One rank's part of a sparse tensor, ready to be reduced.
pub struct Coalesced {
    claim: Claim,
    rows: Rows,
}

impl Coalesced {
    /// Copies and coalesces `tensor`. A fault in it is kept for the reduction, so that every rank raises it.
    pub fn new(name: &str, tensor: &Coo<'_>) -> Self {
        let (rows, fault) = match tensor.coalesce() {
            Ok(rows) => (rows, None),
            Err(fault) => (Rows::default(), Some(format!("{name}: {fault}"))),
        };
        let Coo { dtype, shape, sparse_dims, .. } = *tensor;
        Self { claim: Claim { dtype, shape: shape.to_vec(), sparse_dims, count: rows.keys.len(), fault }, rows }
    }

    /// The part of a rank that touched no row.
    pub fn empty(dtype: DType, shape: &[usize]) -> Self {
        let claim = Claim { dtype, shape: shape.to_vec(), sparse_dims: shape.len().min(1), count: 0, fault: None };
        Self { claim, rows: Rows::default() }
    }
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
    own: &'a Rows,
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
        self.begin(call, format_args!("{op} of {} sparse", tables.len()))?;
        let claims: Vec<Claim> = tables.iter().map(|table| table.claim.clone()).collect();
        let pooled;
        let mut jobs = census::take(call.name, op, tables, &self.exchange_messages(&claims)?)?;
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
