//! Allgather-reduce.

use bucketline_kernels::{Rows, RowsRef};
use bytemuck::{cast_slice, cast_slice_mut};

use super::Job;
use crate::stream::{Sink, Source};
use crate::{Call, Channel, Result};

pub fn reduce(channel: &mut Channel, call: Call<'_>, jobs: &[Job<'_>]) -> Result<Vec<Rows>> {
    let own: Vec<_> = jobs.iter().map(|job| job.own.rows().view()).collect();
    let mut received = room_for(channel, jobs, |rank, table| jobs[table].agreed.counts[rank]);
    channel.all_gather_streams(call, source(&own), received.iter_mut().map(|rows| sink(rows)).collect())?;
    Ok(merge(channel.rank(), jobs, &own, &received))
}

/// For each other rank and each table, room for `count(rank, table)` coalesced rows.
pub fn room_for(channel: &Channel, jobs: &[Job<'_>], count: impl Fn(usize, usize) -> usize) -> Vec<Vec<Rows>> {
    let room = |rank| {
        let tables = jobs.iter().enumerate().filter(|_| rank != channel.rank());
        tables.map(|(table, job)| Rows::room(count(rank, table), job.format.wide_row_bytes())).collect()
    };
    (0..channel.size()).map(room).collect()
}

/// Merges each table's rows in rank order, with this rank's `own` in its place among the `received`.
pub fn merge(rank: usize, jobs: &[Job<'_>], own: &[RowsRef<'_>], received: &[Vec<Rows>]) -> Vec<Rows> {
    let merge_table = |(table, job): (usize, &Job<'_>)| {
        let part = |from: usize| if from == rank { own[table] } else { received[from][table].view() };
        job.format.merge(&(0..received.len()).map(part).collect::<Vec<_>>())
    };
    jobs.iter().enumerate().map(merge_table).collect()
}

/// The wire format: for each table, its keys and then its values.
pub fn source<'a>(tables: &[RowsRef<'a>]) -> Source<'a> {
    Source::new(tables.iter().flat_map(|rows| [cast_slice(rows.keys), rows.values]))
}

pub fn sink(tables: &mut [Rows]) -> Sink<'_> {
    Sink::new(tables.iter_mut().flat_map(|rows| [cast_slice_mut(&mut rows.keys), &mut *rows.values]))
}
