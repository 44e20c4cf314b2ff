//! Gathers and merges rows on one host, with no copy of the other ranks' rows.
//!
//! The keys are gathered first. The values then go through the slots a *window* of keys at a time, and are merged
//! straight from there, while they are still in a cache.

use bucketline_collectives::{Call, Channel, Result, SLOT_BYTES, Sink, Source};
use bucketline_core::sparse::AgreedTable;
use bucketline_kernels::{RowFormat, Rows, RowsRef};
use bytemuck::{cast_slice, cast_slice_mut};

use super::coalesced::OwnRows;

/// Whether the rows are many enough to pay for a round a table, and short enough to fill a slot well.
pub fn suit(channel: &Channel, tables: &[AgreedTable]) -> bool {
    let bytes = |table: &AgreedTable| table.counts.iter().sum::<usize>() * table.format.wide_row_bytes();
    channel.hosts() == 1
        && tables.iter().all(|table| table.format.wide_row_bytes() <= SLOT_BYTES / 4)
        && tables.iter().map(bytes).sum::<usize>() >= tables.len() * SLOT_BYTES / 4
}

pub fn gather_and_merge(
    channel: &mut Channel,
    call: Call<'_>,
    tables: &[AgreedTable],
    own: &[OwnRows<'_>],
) -> Result<Vec<Rows>> {
    let rank = channel.rank();
    let room = |from| tables.iter().map(|table| vec![0; if from == rank { 0 } else { table.counts[from] }]).collect();
    // Indexed by rank and table.
    let mut keys: Vec<Vec<Vec<u64>>> = (0..channel.size()).map(room).collect();
    let sinks = keys.iter_mut().map(|tables| Sink::new(tables.iter_mut().map(|keys| cast_slice_mut(keys)))).collect();
    channel.all_gather_streams(call, Source::new(own.iter().map(|own| cast_slice(own.keys()))), sinks)?;

    let merge = |table: usize| {
        let of_rank = |from: usize| if from == rank { own[table].keys() } else { &keys[from][table][..] };
        merge_table(channel, tables[table].format, own[table], (0..keys.len()).map(of_rank).collect())
    };
    (0..tables.len()).map(merge).collect()
}

/// `left` has each rank's keys, and loses them window by window.
fn merge_table(channel: &mut Channel, format: RowFormat, own: OwnRows<'_>, mut left: Vec<&[u64]>) -> Result<Rows> {
    let (rank, wide_bytes) = (channel.rank(), format.wide_row_bytes());
    let mut result = format.room_for_merging(left.iter().copied());
    let (mut keys, mut values, mut sent) = (&result.keys[..], &mut result.values[..], 0..0);
    let capacity = SLOT_BYTES.checked_div(wide_bytes).unwrap_or(usize::MAX);
    while !keys.is_empty() {
        let end = left.iter().filter_map(|keys| keys.get(capacity)).min().copied().unwrap_or(u64::MAX);
        let windows: Vec<&[u64]> = left.iter_mut().map(|keys| take_below(keys, end)).collect();
        let (window, room);
        window = take_below(&mut keys, end);
        sent = sent.end..sent.end + windows[rank].len();
        (room, values) = values.split_at_mut(window.len() * format.row_bytes());

        let inbox = channel.share_on_host(sent.len() * wide_bytes, |slot| own.write(sent.clone(), slot))?;
        let part = |(rank, keys)| RowsRef { keys, values: inbox.from(rank) };
        format.merge_into(&windows.into_iter().enumerate().map(part).collect::<Vec<_>>(), window, room);
    }
    Ok(result)
}

fn take_below<'a>(keys: &mut &'a [u64], end: u64) -> &'a [u64] {
    let below;
    (below, *keys) = keys.split_at(keys.partition_point(|&key| key < end));
    below
}
