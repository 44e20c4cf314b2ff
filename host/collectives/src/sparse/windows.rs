//! Allgather-reduce on one host, with no copy of the other ranks' rows.
//!
//! The keys are gathered first. The values then go through the slots a *window* of keys at a time, and are merged
//! straight from there, while they are still in a cache.

use bucketline_kernels::{Rows, RowsRef};
use bytemuck::{cast_slice, cast_slice_mut};

use super::Job;
use crate::shm::SLOT_BYTES;
use crate::stream::{Sink, Source};
use crate::{Call, Channel, Result};

/// Whether the rows are many enough to pay for a round a table, and short enough to fill a slot well.
pub fn suit(channel: &Channel, jobs: &[Job<'_>]) -> bool {
    let bytes = |job: &Job<'_>| job.agreed.counts.iter().sum::<usize>() * job.format.wide_row_bytes();
    !channel.spans_hosts()
        && jobs.iter().all(|job| job.format.wide_row_bytes() <= SLOT_BYTES / 4)
        && jobs.iter().map(bytes).sum::<usize>() >= jobs.len() * SLOT_BYTES / 4
}

pub fn reduce(channel: &mut Channel, call: Call<'_>, jobs: &[Job<'_>]) -> Result<Vec<Rows>> {
    let own = channel.rank();
    let room = |rank| jobs.iter().map(|job| vec![0; if rank == own { 0 } else { job.agreed.counts[rank] }]).collect();
    // Indexed by rank and table.
    let mut keys: Vec<Vec<Vec<u64>>> = (0..channel.size()).map(room).collect();
    let sinks = keys.iter_mut().map(|tables| Sink::new(tables.iter_mut().map(|keys| cast_slice_mut(keys)))).collect();
    channel.all_gather_streams(call, Source::new(jobs.iter().map(|job| cast_slice(job.own.keys()))), sinks)?;

    let merge = |(table, job): (usize, &Job<'_>)| {
        let of_rank = |rank: usize| if rank == own { job.own.keys() } else { &keys[rank][table][..] };
        merge_table(channel, job, (0..keys.len()).map(of_rank).collect())
    };
    jobs.iter().enumerate().map(merge).collect()
}

/// `left` has each rank's keys, and loses them window by window.
fn merge_table(channel: &mut Channel, job: &Job<'_>, mut left: Vec<&[u64]>) -> Result<Rows> {
    let (own, format, wide_bytes) = (channel.rank(), job.format, job.format.wide_row_bytes());
    let mut result = format.room_for_merging(left.iter().copied());
    let (mut keys, mut values, mut sent) = (&result.keys[..], &mut result.values[..], 0..0);
    let capacity = SLOT_BYTES.checked_div(wide_bytes).unwrap_or(usize::MAX);
    channel.bytes_sent += (left[own].len() * wide_bytes * (left.len() - 1)) as u64;
    while !keys.is_empty() {
        let end = left.iter().filter_map(|keys| keys.get(capacity)).min().copied().unwrap_or(u64::MAX);
        let windows: Vec<&[u64]> = left.iter_mut().map(|keys| take_below(keys, end)).collect();
        let (window, room);
        window = take_below(&mut keys, end);
        sent = sent.end..sent.end + windows[own].len();
        (room, values) = values.split_at_mut(window.len() * format.row_bytes());

        job.own.write(sent.clone(), &mut channel.boxes().1[..sent.len() * wide_bytes]);
        channel.exchange()?;
        let inbox = channel.boxes().0;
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
