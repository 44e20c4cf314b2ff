//! Posts stalls and deadlocks in this process's shared headers, and reads those of the other processes.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::activity::{Activity, channels};
use super::graph::{self, BlockedCall, Deadlock, Position, Stall};
use super::rendezvous;
use crate::shm::{DEADLOCK_BYTES, STALL_BYTES, SharedHeader};

/// Says that this process waits in `calls`, and returns the deadlock that it is in, if any.
pub(super) fn post(calls: Vec<BlockedCall>, active_thread: Option<String>) -> Option<Deadlock> {
    let channels = channels();
    let (_, largest) = channels.iter().rev().max_by_key(|(_, header)| header.size)?;
    let idle = idle_positions(&channels, &calls);
    let bytes = encode(Stall { rank: largest.rank, calls, idle, active_thread });
    let mut stalls = BTreeMap::new();
    for (_, header) in &channels {
        header.post_stall(&bytes);
        for rank in 0..header.size {
            let process = header.process_of(rank);
            if !stalls.contains_key(&process) {
                stalls.extend(read(header, rank).map(|stall| (process, stall)));
            }
        }
    }
    graph::find(stalls, largest.process_of(largest.rank))
}

pub(super) fn withdraw() {
    channels().iter().for_each(|(_, header)| header.post_stall(&[]));
}

/// Channels that another rank waits on come first, since not all may fit.
fn idle_positions(channels: &[(Arc<Activity>, Arc<SharedHeader>)], calls: &[BlockedCall]) -> Vec<Position> {
    let awaited = channels.iter().filter(|(_, header)| header.is_awaited());
    let mut idle: Vec<Position> = awaited.filter_map(|(activity, _)| activity.idle_position()).collect();
    for position in channels.iter().filter_map(|(activity, _)| rendezvous::idle_position(activity.store)) {
        if !idle.contains(&position) {
            idle.push(position);
        }
    }
    idle.retain(|position| calls.iter().all(|call| call.position.channel != position.channel));
    idle
}

/// Leaving out idle channels, or the whole stall, can hide a deadlock but never makes one up.
fn encode(mut stall: Stall) -> Vec<u8> {
    loop {
        match postcard::to_stdvec(&stall) {
            Ok(bytes) if bytes.len() <= STALL_BYTES => return bytes,
            _ if stall.idle.pop().is_none() => return Vec::new(),
            _ => {}
        }
    }
}

fn read(header: &SharedHeader, rank: usize) -> Option<Stall> {
    let stall = postcard::from_bytes(&header.stall_of(rank)).ok()?;
    (rank == header.rank || !header.is_gone(rank)).then_some(stall)
}

/// The thread that keeps a waiting `rank` from counting as stuck.
pub fn active_thread_of(header: &SharedHeader, rank: usize) -> Option<String> {
    read(header, rank)?.active_thread
}

/// Ends the waits on those of the deadlock's channels that this process has.
pub(super) fn spread(deadlock: &Deadlock) {
    let mut deadlock = deadlock.clone();
    let bytes = loop {
        match postcard::to_stdvec(&deadlock) {
            Ok(bytes) if bytes.len() <= DEADLOCK_BYTES => break bytes,
            _ if deadlock.channels.pop().is_none() => return,
            _ => {}
        }
    };
    let concerned = channels().into_iter().filter(|(activity, _)| deadlock.channels.contains(&activity.id));
    concerned.for_each(|(_, header)| header.post_deadlock(&bytes));
}

/// Passes on the deadlock that is posted on `header`, as its finder may not have had all the channels.
pub fn spread_from(header: &SharedHeader) {
    posted_on(header).inspect(spread);
}

pub fn posted_on(header: &SharedHeader) -> Option<Deadlock> {
    Some(header.deadlock()).filter(|bytes| !bytes.is_empty()).and_then(|bytes| postcard::from_bytes(&bytes).ok())
}

/// Each with the channel that it is posted on.
pub(super) fn all_posted() -> impl Iterator<Item = (u64, Deadlock)> {
    channels().into_iter().filter_map(|(activity, header)| Some((activity.id, posted_on(&header)?)))
}
