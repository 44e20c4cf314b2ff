//! The three ways for rows to travel. All give the same bits, unless a recipe has the values packed.

use bucketline_collectives::{Call, Channel, Result};
use bucketline_core::SparseStrategy;
use bucketline_core::sparse::{AgreedTable, choose_strategy};
use bucketline_kernels::compress::Packing;

use super::agreement::{check_ranks, gather_counts, gather_per_table};
use super::backend::{RowCounts, SparseBackend};

/// How a caller wants rows to travel.
#[derive(Clone, Copy)]
pub enum Travel {
    /// By a strategy that is chosen from the exchanged counts.
    Chosen,
    /// By this one.
    By(SparseStrategy),
    /// To all ranks, with the values in that form. No other strategy would round them alike.
    Packed(Packing),
}

impl From<Option<SparseStrategy>> for Travel {
    fn from(strategy: Option<SparseStrategy>) -> Self {
        strategy.map_or(Self::Chosen, Self::By)
    }
}

impl Travel {
    /// For that many ranks or hosts that send rows.
    pub(super) fn strategy(self, tables: &[AgreedTable], senders: usize) -> SparseStrategy {
        match self {
            Self::Chosen => choose_strategy(tables, senders),
            Self::By(strategy) => strategy,
            Self::Packed(_) => SparseStrategy::AllGather,
        }
    }
}

/// Merges all ranks' rows of each table. `own` has this rank's.
pub fn reduce<B: SparseBackend>(
    backend: &mut B,
    channel: &mut Channel,
    call: Call<'_>,
    travel: Travel,
    strategy: SparseStrategy,
    tables: &[AgreedTable],
    own: Vec<B::Own>,
) -> Result<Vec<B::Merged>> {
    if let Travel::Packed(packing) = travel {
        let reduce = |(table, own)| backend.gather_packed_and_merge(channel, call, table, own, packing);
        return tables.iter().zip(own).map(reduce).collect();
    }
    match strategy {
        SparseStrategy::AllGather => backend.gather_and_merge(channel, call, tables, own),
        SparseStrategy::ByOwner => {
            let runs = split_by_owner(backend, channel, call, tables, &own)?;
            let merged = backend.all_to_all_and_merge(channel, tables, own, &runs)?;
            let counts = gather_counts(channel, call, merged.iter().map(B::count).collect())?;
            // The owners' ranges ascend with the rank, so the keys stay in order.
            backend.concatenate(channel, call, tables, merged, &counts)
        }
        SparseStrategy::Dense => {
            tables.iter().zip(own).map(|(table, own)| backend.sum_whole_table(channel, call, table, own)).collect()
        }
    }
}

/// Gives each rank one range of every table's keys, and returns for each rank how many of its rows lie in each range.
///
/// Popular rows often have low keys, so the ranges are cut at the quantiles of the rank with the most rows, and not
/// in equal steps.
fn split_by_owner<B: SparseBackend>(
    backend: &B,
    channel: &mut Channel,
    call: Call<'_>,
    tables: &[AgreedTable],
    own: &[B::Own],
) -> Result<Vec<RowCounts>> {
    let (rank, size) = (channel.rank(), channel.size());
    let propose = |(table, own): (&AgreedTable, _)| {
        let quantiles: Vec<usize> = (1..size).map(|cut| cut * table.counts[rank] / size).collect();
        if table.fullest_rank() == rank { backend.keys_at(own, &quantiles) } else { Ok(Vec::new()) }
    };
    let cuts = gather_per_table(channel, call, tables.iter().zip(own).map(propose).collect::<Result<_>>()?)?;

    let mut runs = RowCounts::new();
    for (position, (table, own)) in tables.iter().zip(own).enumerate() {
        let (fullest, cuts) = (table.fullest_rank(), &cuts[table.fullest_rank()][position]);
        check_ranks(channel, call, |sender| sender != fullest || (cuts.len() == size - 1 && cuts.is_sorted()))?;
        let bounds = [&[0], &backend.count_below(own, cuts)?[..], &[table.counts[rank]]].concat();
        runs.push(bounds.windows(2).map(|pair| pair[1] - pair[0]).collect());
    }
    let runs = gather_per_table(channel, call, runs)?;
    check_ranks(channel, call, |sender| {
        let total = |runs: &[usize]| runs.iter().copied().fold(0, usize::saturating_add);
        runs[sender].iter().zip(tables).all(|(runs, table)| runs.len() == size && total(runs) == table.counts[sender])
    })?;
    Ok(runs)
}
