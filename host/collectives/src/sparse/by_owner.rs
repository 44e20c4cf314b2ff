//! Each rank merges one range of every table's keys, and the merged ranges are gathered.

use bucketline_kernels::{Rows, RowsRef};
use bytemuck::cast_slice_mut;

use super::Job;
use super::gather::{merge, room_for, sink, source};
use crate::stream::Sink;
use crate::{Call, Channel, Result};

pub fn reduce(channel: &mut Channel, call: Call<'_>, jobs: &[Job<'_>]) -> Result<Vec<Rows>> {
    let cuts = agree_on_cuts(channel, jobs)?;
    let owned = merge_own_range(channel, jobs, &cuts)?;
    concatenate(channel, call, jobs, &owned)
}

/// For each table, the `size + 1` keys that bound the ranks' ranges. Popular rows often have low keys, so the cuts
/// are the quantiles of the rank with the most rows, not even steps.
fn agree_on_cuts(channel: &mut Channel, jobs: &[Job<'_>]) -> Result<Vec<Vec<u64>>> {
    let (rank, size) = (channel.rank(), channel.size());
    let fullest = |job: &Job<'_>| (0..size).max_by_key(|&rank| job.agreed.counts[rank]).unwrap_or(0);
    let propose = |job: &Job<'_>| {
        let keys = job.own.keys();
        let inner = (1..size).map(|cut| keys.get(cut * keys.len() / size).copied().unwrap_or(0));
        if fullest(job) == rank { [0].into_iter().chain(inner).chain([u64::MAX]).collect() } else { Vec::new() }
    };
    let mut proposals = channel.exchange_messages(&jobs.iter().map(propose).collect::<Vec<Vec<u64>>>())?;
    Ok(jobs.iter().enumerate().map(|(table, job)| std::mem::take(&mut proposals[fullest(job)][table])).collect())
}

fn merge_own_range(channel: &mut Channel, jobs: &[Job<'_>], cuts: &[Vec<u64>]) -> Result<Vec<Rows>> {
    let rank = channel.rank();
    let for_owner = |owner: usize| {
        jobs.iter().zip(cuts).map(move |(job, cuts)| job.own.rows().within(cuts[owner]..cuts[owner + 1]))
    };
    let parts: Vec<Vec<RowsRef<'_>>> = (0..channel.size()).map(|owner| for_owner(owner).collect()).collect();
    // Indexed by sender, owner and table.
    let counts = channel.exchange_messages(&parts.iter().map(|tables| row_counts(tables)).collect::<Vec<_>>())?;
    let bytes = |sender: usize, owner: usize| {
        counts[sender][owner].iter().zip(jobs).map(|(count, job)| count * job.keyed_row_bytes()).sum()
    };
    let mut received = room_for(channel, jobs, |sender, table| counts[sender][rank][table]);
    let sinks = received.iter_mut().map(|tables| sink(tables)).collect();
    channel.all_to_all_streams(&bytes, parts.iter().map(|tables| source(tables)).collect(), sinks)?;
    Ok(merge(rank, jobs, &parts[rank], &received))
}

/// The ranges ascend with the rank, so gathering them end to end keeps the keys in order.
fn concatenate(channel: &mut Channel, call: Call<'_>, jobs: &[Job<'_>], owned: &[Rows]) -> Result<Vec<Rows>> {
    let owned: Vec<_> = owned.iter().map(Rows::view).collect();
    let counts = channel.exchange_messages(&row_counts(&owned))?;
    let total = |table: usize| counts.iter().map(|of_rank| of_rank[table]).sum();
    let mut results: Vec<Rows> =
        jobs.iter().enumerate().map(|(t, job)| Rows::room(total(t), job.format.row_bytes())).collect();

    let mut places: Vec<Vec<&mut [u8]>> = counts.iter().map(|_| Vec::new()).collect();
    for (table, Rows { keys, values }) in results.iter_mut().enumerate() {
        let (mut keys, mut values) = (&mut keys[..], &mut values[..]);
        for (owner, places) in places.iter_mut().enumerate() {
            let (count, next_keys, next_values);
            count = counts[owner][table];
            (next_keys, keys) = keys.split_at_mut(count);
            (next_values, values) = values.split_at_mut(count * jobs[table].format.row_bytes());
            if owner == channel.rank() {
                next_keys.copy_from_slice(owned[table].keys);
                next_values.copy_from_slice(owned[table].values);
            }
            places.extend([cast_slice_mut(next_keys), next_values]);
        }
    }
    channel.all_gather_streams(call, source(&owned), places.into_iter().map(Sink::new).collect())?;
    Ok(results)
}

fn row_counts(tables: &[RowsRef<'_>]) -> Vec<usize> {
    tables.iter().map(|rows| rows.keys.len()).collect()
}
