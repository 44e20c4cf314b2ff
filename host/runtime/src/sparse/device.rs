//! Sparse all-reduce on a CUDA device. The rows travel through NCCL, and their counts over the CPU's channel.

use bucketline_collectives::{Call, Channel, Result};
use bucketline_core::SparseStrategy;
use bucketline_core::sparse::{AgreedTable, TableClaim};
use bucketline_cuda::{DeviceCoo, DeviceRows, DeviceTable, Gpu, Interval, KeyedRows, RowExchange};
use bucketline_kernels::Op;
use bucketline_kernels::compress::Packing;

use super::agreement::agree;
use super::backend::{RowCounts, SparseBackend};
use super::strategies::{self, Travel};

/// The result of a sparse all-reduce on a device.
pub struct DeviceReduction {
    /// The reduced tensors, in the order they were given.
    pub tables: Vec<DeviceRows>,
    /// How the rows travelled.
    pub strategy: SparseStrategy,
    /// The bytes that went from this rank to others.
    pub bytes_sent: u64,
    /// When they travelled.
    pub interval: Interval,
}

/// Sums or averages several sparse tensors at once. The host waits for the device, as it needs the counts of rows.
pub fn all_reduce_on_device(
    gpu: &Gpu,
    channel: &mut Channel,
    call: Call<'_>,
    op: Op,
    travel: Travel,
    tables: &[DeviceTable<'_>],
) -> Result<DeviceReduction> {
    let (mut claims, mut own) = (Vec::new(), Vec::new());
    for table in tables {
        let rows = gpu.coalesce_table(table).map_err(|error| channel.fail(error))?;
        let count = rows.as_ref().map(KeyedRows::count).map_err(|fault| format!("{}: {fault}", table.name));
        let DeviceCoo { dtype, ref shape, sparse_dims, .. } = *table.entries;
        claims.push(TableClaim { dtype, shape: shape.clone(), sparse_dims, count });
        own.extend(rows);
    }
    let tables = agree(channel, call, op, ", on a device", claims)?;
    let strategy = travel.strategy(&tables, channel.size());
    let reduce = || {
        let mut exchange = RowExchange::begin(gpu, call.name)?;
        let merged = strategies::reduce(&mut exchange, channel, call, travel, strategy, &tables, own)?;
        let results = tables.into_iter().zip(merged).map(|(table, rows)| exchange.result(table, rows));
        let (tables, interval) = (results.collect::<Result<_>>()?, exchange.interval()?);
        Ok(DeviceReduction { tables, strategy, bytes_sent: exchange.bytes_sent, interval })
    };
    reduce().map_err(|error| channel.fail(error))
}

/// The tables go one at a time, so that only one table's unmerged rows take memory.
impl SparseBackend for RowExchange<'_> {
    type Own = KeyedRows;
    type Merged = KeyedRows;

    fn count(rows: &KeyedRows) -> usize {
        rows.count()
    }

    fn keys_at(&self, own: &KeyedRows, positions: &[usize]) -> Result<Vec<u64>> {
        RowExchange::keys_at(self, own, positions)
    }

    fn count_below(&self, own: &KeyedRows, keys: &[u64]) -> Result<Vec<usize>> {
        RowExchange::count_below(self, own, keys)
    }

    fn gather_and_merge(
        &mut self,
        _: &mut Channel,
        _: Call<'_>,
        tables: &[AgreedTable],
        own: Vec<KeyedRows>,
    ) -> Result<Vec<KeyedRows>> {
        let reduce = |(table, own): (&AgreedTable, _)| {
            let all = self.all_gather(own, &table.counts, table.format.wide_row_bytes())?;
            self.merge(table, &all)
        };
        tables.iter().zip(own).map(reduce).collect()
    }

    fn gather_packed_and_merge(
        &mut self,
        _: &mut Channel,
        _: Call<'_>,
        table: &AgreedTable,
        own: KeyedRows,
        packing: Packing,
    ) -> Result<KeyedRows> {
        let all = self.all_gather_packed(own, table, packing)?;
        self.merge(table, &all)
    }

    fn all_to_all_and_merge(
        &mut self,
        channel: &mut Channel,
        tables: &[AgreedTable],
        own: Vec<KeyedRows>,
        runs: &[RowCounts],
    ) -> Result<Vec<KeyedRows>> {
        let rank = channel.rank();
        let reduce = |(table, own): (usize, _)| {
            let received: Vec<usize> = runs.iter().map(|of_sender| of_sender[table][rank]).collect();
            let all = self.all_to_all(own, &runs[rank][table], &received, tables[table].format.wide_row_bytes())?;
            self.merge(&tables[table], &all)
        };
        own.into_iter().enumerate().map(reduce).collect()
    }

    fn concatenate(
        &mut self,
        _: &mut Channel,
        _: Call<'_>,
        tables: &[AgreedTable],
        merged: Vec<KeyedRows>,
        counts: &RowCounts,
    ) -> Result<Vec<KeyedRows>> {
        let gather =
            |(table, rows): (usize, _)| self.all_gather(rows, &counts[table], tables[table].format.row_bytes());
        let results = merged.into_iter().enumerate().map(gather).collect::<Result<_>>()?;
        // The other strategies end by reading a count from the device, which waits too.
        self.gpu.wait_for_all()?;
        Ok(results)
    }

    fn sum_whole_table(
        &mut self,
        _: &mut Channel,
        _: Call<'_>,
        table: &AgreedTable,
        own: KeyedRows,
    ) -> Result<KeyedRows> {
        RowExchange::sum_whole_table(self, table, &own)
    }
}
