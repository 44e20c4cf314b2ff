//! Sparse all-reduce on the CPU.

use std::cell::OnceCell;
use std::marker::PhantomData;

use bucketline_collectives::{Call, Channel, Result, Sink, Source};
use bucketline_core::sparse::{AgreedTable, TableClaim};
use bucketline_kernels::compress::{Chain, Dither, Operand, Packing};
use bucketline_kernels::{Buffer, Coo, DType, Op, Reduction, RowFormat, Rows, RowsRef, Table};
use bytemuck::{cast_slice, cast_slice_mut};

use super::agreement::{agree, gather_counts};
use super::backend::{RowCounts, SparseBackend};
use super::coalesced::{Coalesced, OwnRows, SparseTensor, sort};
use super::strategies::{self, Travel};
use super::windows;

/// Sums or averages several sparse tensors at once.
pub fn all_reduce_on_cpu(
    channel: &mut Channel,
    call: Call<'_>,
    op: Op,
    travel: Travel,
    tables: &[&Coalesced],
) -> Result<Vec<SparseTensor>> {
    let (claims, own) = tables.iter().map(|table| (table.claim.clone(), OwnRows::Summed(&table.rows))).unzip();
    all_reduce(channel, call, op, travel, claims, own)
}

/// The same for one `tensor`, of which it needs no coalesced copy.
pub fn all_reduce_coo(channel: &mut Channel, call: Call<'_>, op: Op, tensor: &Coo<'_>) -> Result<SparseTensor> {
    let ((claim, sorted), sums) = (sort("the tensor", tensor), OnceCell::new());
    let own = Vec::from_iter(sorted.as_ref().map(|sorted| OwnRows::Unsummed(sorted, &sums)));
    Ok(all_reduce(channel, call, op, Travel::Chosen, vec![claim], own)?.remove(0))
}

/// `own` has the rows of each table, unless one of the `claims` has a fault.
fn all_reduce(
    channel: &mut Channel,
    call: Call<'_>,
    op: Op,
    travel: Travel,
    claims: Vec<TableClaim>,
    own: Vec<OwnRows<'_>>,
) -> Result<Vec<SparseTensor>> {
    let mut tables = agree(channel, call, op, "", claims)?;
    let senders = if channel.hosts() > 1 { channel.hosts() } else { channel.size() };
    let subtotals = if senders < channel.size() { merge_on_leader(channel, &tables, &own)? } else { None };
    let own = subtotals.as_ref().map_or(own, |subtotals| subtotals.iter().map(OwnRows::Summed).collect());
    if senders < channel.size() {
        let counts = gather_counts(channel, call, own.iter().map(|own| own.keys().len()).collect())?;
        tables.iter_mut().zip(counts).for_each(|(table, counts)| table.counts = counts);
    }
    let strategy = travel.strategy(&tables, senders);
    let merged = strategies::reduce(&mut Cpu(PhantomData), channel, call, travel, strategy, &tables, own)?;
    let tensor = |(rows, table): (Rows, &AgreedTable)| SparseTensor {
        sparse_dims: table.sparse_shape.len(),
        count: rows.keys.len(),
        indices: rows.indices(&table.sparse_shape),
        values: rows.values,
        strategy,
    };
    Ok(merged.into_iter().zip(&tables).map(tensor).collect())
}

/// Moves the rows of this host's ranks to its leader, which sums them. Returns this rank's rows of each table
/// afterwards, or nothing if it is alone on its host and keeps its own.
///
/// A row that several of a host's ranks touched then crosses a link once. And since the other ranks are left with no
/// rows, any strategy that sums the ranks in order now sums the hosts in order.
fn merge_on_leader(channel: &mut Channel, tables: &[AgreedTable], own: &[OwnRows<'_>]) -> Result<Option<Vec<Rows>>> {
    let ranks = channel.local_ranks().to_vec();
    let bytes = |&rank: &usize| tables.iter().map(|table| table.counts[rank] * table.keyed_row_bytes()).sum();
    let Some(longest) = ranks[1..].iter().map(bytes).max() else { return Ok(None) };
    if channel.rank() != ranks[0] {
        channel.gather_on_leader(longest, source(&views(own)), Vec::new())?;
        return Ok(Some(tables.iter().map(|_| Rows::default()).collect()));
    }
    let mut received = Received::room(tables, ranks.len(), 0, |sender, table| tables[table].counts[ranks[sender]]);
    channel.gather_on_leader(longest, Source::default(), received.sinks().split_off(1))?;
    Ok(Some(received.merge(tables.iter().map(|table| table.format.for_subtotals()), &views(own))))
}

/// It has no state. The lifetime is that of the rows that it is given.
struct Cpu<'a>(PhantomData<OwnRows<'a>>);

impl<'a> SparseBackend for Cpu<'a> {
    type Own = OwnRows<'a>;
    type Merged = Rows;

    fn count(rows: &Rows) -> usize {
        rows.keys.len()
    }

    fn keys_at(&self, own: &OwnRows<'a>, positions: &[usize]) -> Result<Vec<u64>> {
        Ok(positions.iter().map(|&position| own.keys().get(position).copied().unwrap_or(0)).collect())
    }

    fn count_below(&self, own: &OwnRows<'a>, keys: &[u64]) -> Result<Vec<usize>> {
        Ok(keys.iter().map(|bound| own.keys().partition_point(|key| key < bound)).collect())
    }

    fn gather_and_merge(
        &mut self,
        channel: &mut Channel,
        call: Call<'_>,
        tables: &[AgreedTable],
        own: Vec<OwnRows<'a>>,
    ) -> Result<Vec<Rows>> {
        if windows::suit(channel, tables) {
            return windows::gather_and_merge(channel, call, tables, &own);
        }
        let (own, count) = (views(&own), |sender: usize, table: usize| tables[table].counts[sender]);
        let mut received = Received::room(tables, channel.size(), channel.rank(), count);
        channel.all_gather_streams(call, source(&own), received.sinks())?;
        Ok(received.merge(tables.iter().map(|table| table.format), &own))
    }

    fn gather_packed_and_merge(
        &mut self,
        channel: &mut Channel,
        call: Call<'_>,
        table: &AgreedTable,
        own: OwnRows<'a>,
        packing: Packing,
    ) -> Result<Rows> {
        let (own, wide) = (own.rows(), table.format.dtype.real().accumulator());
        let len = |count: usize| count * table.format.wide_row_bytes() / wide.size();
        let room = |count: usize| Rows { keys: vec![0; count], values: Buffer::scratch(packing.bytes(len(count))) };
        let mut sent = Rows { keys: own.keys.clone(), ..room(own.keys.len()) };
        Chain::stored(&own.values[..], wide, len(own.keys.len())).pack(packing, Dither::default(), &mut sent.values);
        let mut parts: Vec<Rows> = table.counts.iter().map(|&count| room(count)).collect();
        let sinks = parts.iter_mut().map(|rows| Sink::new([cast_slice_mut(&mut rows.keys), &mut *rows.values]));
        channel.all_gather_streams(call, source(&[sent.view()]), sinks.collect())?;
        parts[channel.rank()] = sent;
        for Rows { keys, values } in &mut parts {
            let packed = std::mem::replace(values, Buffer::scratch(len(keys.len()) * wide.size()));
            let unpacked = Chain::new(len(keys.len()), Operand::packed(&packed[..], packing));
            unpacked.pack(Packing::Cast(wide), Dither::default(), values);
        }
        Ok(table.format.merge(&parts.iter().map(Rows::view).collect::<Vec<_>>()))
    }

    fn all_to_all_and_merge(
        &mut self,
        channel: &mut Channel,
        tables: &[AgreedTable],
        own: Vec<OwnRows<'a>>,
        runs: &[RowCounts],
    ) -> Result<Vec<Rows>> {
        let (rank, size) = (channel.rank(), channel.size());
        let mut for_owners = vec![Vec::new(); size];
        for (own, runs) in own.iter().zip(&runs[rank]) {
            let mut positions = 0..0;
            for (for_owner, run) in for_owners.iter_mut().zip(runs) {
                positions = positions.end..positions.end + run;
                for_owner.push(own.rows().slice(positions.clone()));
            }
        }
        let bytes = |sender: usize, owner: usize| {
            runs[sender].iter().zip(tables).map(|(runs, table)| runs[owner] * table.keyed_row_bytes()).sum()
        };
        let mut received = Received::room(tables, size, rank, |sender, table| runs[sender][table][rank]);
        channel.all_to_all_streams(&bytes, for_owners.iter().map(|rows| source(rows)).collect(), received.sinks())?;
        Ok(received.merge(tables.iter().map(|table| table.format), &for_owners[rank]))
    }

    fn concatenate(
        &mut self,
        channel: &mut Channel,
        call: Call<'_>,
        tables: &[AgreedTable],
        merged: Vec<Rows>,
        counts: &RowCounts,
    ) -> Result<Vec<Rows>> {
        let merged: Vec<_> = merged.iter().map(Rows::view).collect();
        let room = |(table, counts): (&AgreedTable, &Vec<_>)| Rows::room(counts.iter().sum(), table.format.row_bytes());
        let mut results: Vec<Rows> = tables.iter().zip(counts).map(room).collect();
        let mut places: Vec<Vec<&mut [u8]>> = (0..channel.size()).map(|_| Vec::new()).collect();
        for (table, Rows { keys, values }) in results.iter_mut().enumerate() {
            let (mut keys, mut values) = (&mut keys[..], &mut values[..]);
            for (owner, (places, &count)) in places.iter_mut().zip(&counts[table]).enumerate() {
                let (next_keys, next_values);
                (next_keys, keys) = keys.split_at_mut(count);
                (next_values, values) = values.split_at_mut(count * tables[table].format.row_bytes());
                if owner == channel.rank() {
                    next_keys.copy_from_slice(merged[table].keys);
                    next_values.copy_from_slice(merged[table].values);
                }
                places.extend([cast_slice_mut(next_keys), next_values]);
            }
        }
        channel.all_gather_streams(call, source(&merged), places.into_iter().map(Sink::new).collect())?;
        Ok(results)
    }

    fn sum_whole_table(
        &mut self,
        channel: &mut Channel,
        call: Call<'_>,
        table: &AgreedTable,
        own: OwnRows<'a>,
    ) -> Result<Rows> {
        let mut whole = Table::spread(table.format, table.length(), own.rows().view());
        channel.all_reduce(call, Reduction::new(Op::Sum, whole.dtype())?, &mut whole.values)?;
        channel.all_reduce(call, Reduction::new(Op::Or, DType::U8)?, &mut whole.touched)?;
        Ok(whole.collect())
    }
}

fn views<'a>(own: &[OwnRows<'a>]) -> Vec<RowsRef<'a>> {
    own.iter().map(|own| own.rows().view()).collect()
}

/// The wire format: for each table, its keys and then its values.
fn source<'a>(tables: &[RowsRef<'a>]) -> Source<'a> {
    Source::new(tables.iter().flat_map(|rows| [cast_slice(rows.keys), rows.values]))
}

/// The coalesced rows that this rank gets from others.
struct Received {
    /// Indexed by sender and table. This rank's own place is empty.
    rows: Vec<Vec<Rows>>,
    own_place: usize,
}

impl Received {
    /// Room for `count(sender, table)` rows.
    fn room(tables: &[AgreedTable], senders: usize, own_place: usize, count: impl Fn(usize, usize) -> usize) -> Self {
        let room = |sender| {
            let tables = tables.iter().enumerate().filter(|_| sender != own_place);
            tables.map(|(position, table)| Rows::room(count(sender, position), table.format.wide_row_bytes())).collect()
        };
        Self { rows: (0..senders).map(room).collect(), own_place }
    }

    fn sinks(&mut self) -> Vec<Sink<'_>> {
        let parts = self.rows.iter_mut().map(|tables| tables.iter_mut());
        parts
            .map(|parts| Sink::new(parts.flat_map(|rows| [cast_slice_mut(&mut rows.keys), &mut *rows.values])))
            .collect()
    }

    /// Merges each table's rows in the order of the senders, with this rank's `own` in their place.
    fn merge(&self, formats: impl Iterator<Item = RowFormat>, own: &[RowsRef<'_>]) -> Vec<Rows> {
        let merge_table = |(table, format): (usize, RowFormat)| {
            let part =
                |sender: usize| if sender == self.own_place { own[table] } else { self.rows[sender][table].view() };
            format.merge(&(0..self.rows.len()).map(part).collect::<Vec<_>>())
        };
        formats.enumerate().map(merge_table).collect()
    }
}
