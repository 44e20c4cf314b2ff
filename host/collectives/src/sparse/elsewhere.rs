//! The census for tables whose rows lie on a device, and travel by other means.

use bucketline_kernels::{DType, Op, Rows};

use super::census::{self, Claim};
use super::{Coalesced, SparseStrategy};
use crate::{Call, Channel, Result};

/// What all ranks have agreed on for one table.
pub struct TableCounts {
    /// The lengths of the sparse dimensions.
    pub sparse_shape: Vec<usize>,
    /// Each rank's number of rows.
    pub counts: Vec<usize>,
}

impl Coalesced {
    /// Stands for a coalesced tensor of `count` rows, or for one with a fault, in [`Channel::exchange_counts`] only.
    pub fn elsewhere(dtype: DType, shape: &[usize], sparse_dims: usize, count: Result<usize, String>) -> Self {
        Self { claim: Claim::new(dtype, shape, sparse_dims, count), rows: Rows::default() }
    }
}

impl Channel {
    /// Compares the ranks' `tables` as [`Channel::all_reduce_sparse`] does, and chooses a strategy, but moves no row.
    pub fn exchange_counts(
        &mut self,
        call: Call<'_>,
        op: Op,
        tables: &[Coalesced],
    ) -> Result<(SparseStrategy, Vec<TableCounts>)> {
        self.begin(call, format_args!("{op} of {} sparse, on a device", tables.len()))?;
        let jobs = census::take(self, call.name, op, &tables.iter().map(Coalesced::table).collect::<Vec<_>>())?;
        let strategy = census::choose(&jobs, self.size());
        let census =
            |job: super::Job<'_>| TableCounts { sparse_shape: job.agreed.sparse_shape, counts: job.agreed.counts };
        Ok((strategy, jobs.into_iter().map(census).collect()))
    }
}
