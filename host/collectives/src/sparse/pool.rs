//! On several hosts, each leader first merges the rows of its own host.
//!
//! A row that several of its ranks touched then crosses a link once. And since the other ranks are left with no rows,
//! any strategy that sums the ranks in order now sums the hosts in order.

use bucketline_kernels::Rows;

use super::Job;
use super::gather::{room_for, sink, source};
use crate::algorithms::chunks;
use crate::shm::SLOT_BYTES;
use crate::{Channel, Result};

/// This rank's rows of each table afterwards; nothing if it is alone on its host, and keeps its own.
pub fn merge_on_host(channel: &mut Channel, jobs: &[Job<'_>]) -> Result<Option<Vec<Rows>>> {
    let (rank, leader, neighbours) = (channel.rank(), channel.board().leader(), channel.board().neighbours().to_vec());
    if neighbours.len() == 1 {
        return Ok(None);
    }
    let bytes = |from: usize| jobs.iter().map(move |job| job.agreed.counts[from] * job.keyed_row_bytes()).sum();
    let longest = neighbours[1..].iter().map(|&from| bytes(from)).max().unwrap_or(0);
    let own: Vec<_> = jobs.iter().map(|job| job.own.rows().view()).collect();
    if rank != leader {
        let mut rows = source(&own);
        channel.bytes_sent += rows.len() as u64;
        for _ in chunks(longest, SLOT_BYTES) {
            rows.pour(channel.boxes().1);
            channel.round()?;
        }
        return Ok(Some(jobs.iter().map(|_| Rows::default()).collect()));
    }

    let count = |from, table: usize| if neighbours.contains(&from) { jobs[table].agreed.counts[from] } else { 0 };
    let mut received = room_for(channel, jobs, count);
    let mut sinks: Vec<_> = received.iter_mut().map(|tables| sink(tables)).collect();
    for _ in chunks(longest, SLOT_BYTES) {
        channel.round()?;
        let inbox = channel.boxes().0;
        neighbours[1..].iter().for_each(|&from| sinks[from].fill(inbox.from(from)));
    }
    let merge = |(table, job): (usize, &Job<'_>)| {
        let others = neighbours[1..].iter().map(|&from| received[from][table].view());
        job.format.for_subtotals().merge(&[own[table]].into_iter().chain(others).collect::<Vec<_>>())
    };
    Ok(Some(jobs.iter().enumerate().map(merge).collect()))
}

/// Puts the `merged` rows in the place of this rank's own, and tells all ranks how many they are.
pub fn recount<'a>(channel: &mut Channel, jobs: &mut [Job<'a>], merged: Option<&'a [Rows]>) -> Result<()> {
    jobs.iter_mut().zip(merged.unwrap_or_default()).for_each(|(job, rows)| job.own = rows);
    let counts = channel.exchange_messages(&jobs.iter().map(|job| job.own.keys().len()).collect::<Vec<_>>())?;
    for (table, job) in jobs.iter_mut().enumerate() {
        job.agreed.counts = counts.iter().map(|of_rank| of_rank[table]).collect();
    }
    Ok(())
}
