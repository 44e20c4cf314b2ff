//! What a device offers to the sparse strategies.

use bucketline_collectives::{Call, Channel, Result};
use bucketline_core::sparse::AgreedTable;
use bucketline_kernels::compress::Packing;

/// Numbers of rows, indexed by table and then by rank.
pub type RowCounts = Vec<Vec<usize>>;

/// The primitives of a sparse all-reduce. A method that takes a channel is a collective, and takes all tables at once
/// so that they can share its rounds. To *merge* is to sum the rows of each key in rank order, divide, and round.
pub trait SparseBackend {
    /// One rank's coalesced rows of a table, in the accumulator type.
    type Own;
    /// Merged rows.
    type Merged;

    fn count(rows: &Self::Merged) -> usize;

    /// The keys at `positions`, or 0 where there is none.
    fn keys_at(&self, own: &Self::Own, positions: &[usize]) -> Result<Vec<u64>>;

    /// For each of `keys`, how many rows have a lower one.
    fn count_below(&self, own: &Self::Own, keys: &[u64]) -> Result<Vec<usize>>;

    /// Merges all rows of all ranks.
    fn gather_and_merge(
        &mut self,
        channel: &mut Channel,
        call: Call<'_>,
        tables: &[AgreedTable],
        own: Vec<Self::Own>,
    ) -> Result<Vec<Self::Merged>>;

    /// The same for one table, whose values are packed on the way. All merge what those unpack to.
    fn gather_packed_and_merge(
        &mut self,
        channel: &mut Channel,
        call: Call<'_>,
        table: &AgreedTable,
        own: Self::Own,
        packing: Packing,
    ) -> Result<Self::Merged>;

    /// Each rank sends its rows in runs, one to each rank, and merges what it gets. The lengths of a rank's runs are
    /// `runs[rank]`, which must come from the last collective on `channel`.
    fn all_to_all_and_merge(
        &mut self,
        channel: &mut Channel,
        tables: &[AgreedTable],
        own: Vec<Self::Own>,
        runs: &[RowCounts],
    ) -> Result<Vec<Self::Merged>>;

    /// All ranks' `merged` rows, end to end in rank order.
    fn concatenate(
        &mut self,
        channel: &mut Channel,
        call: Call<'_>,
        tables: &[AgreedTable],
        merged: Vec<Self::Merged>,
        counts: &RowCounts,
    ) -> Result<Vec<Self::Merged>>;

    /// Merges all rows of all ranks by a dense sum of the whole table.
    fn sum_whole_table(
        &mut self,
        channel: &mut Channel,
        call: Call<'_>,
        table: &AgreedTable,
        own: Self::Own,
    ) -> Result<Self::Merged>;
}
