//! The start of the shared file, which tells how far each rank has come and whether it is alive.
//!
//! The ranks of this host write their own records. Those of other hosts' ranks hold what their leaders have reported.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use rustix::time::{ClockId, clock_gettime};

use super::arena::Arena;
use super::file::SharedFile;
use super::layout::{GroupRecord, RankRecord, file_len, rings_offset};
use super::mapping::Mapping;
use super::wake_signal::WakeSignal;
use crate::Result;
use crate::topology::Topology;

/// A clock that all processes of a host share.
pub fn now_ns() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// What any thread may look at: the counters, and who is alive.
pub struct SharedHeader {
    pub(super) arena: Arena,
    pub(super) file: SharedFile,
    pub(super) mapping: Mapping,
    pub rank: usize,
    pub size: usize,
    pub topology: Topology,
    /// This rank's host.
    pub host: usize,
}

impl SharedHeader {
    /// Marks `rank` as alive.
    pub(super) fn open(file: SharedFile, rank: usize, topology: Topology, process: u64) -> Result<Self> {
        let (size, host) = (topology.size(), topology.host_of(rank));
        let mapping = Mapping::new(&file, 0, rings_offset(size))?;
        file.hold(rank)?;
        let header = Self { arena: Arena::new(&file), file, mapping, rank, size, topology, host };
        header.record(rank).process.store(process | 1, Release);
        Ok(header)
    }

    /// The ranks of this host, this one among them.
    pub fn local_ranks(&self) -> &[usize] {
        self.topology.ranks_of(self.host)
    }

    pub fn is_local(&self, rank: usize) -> bool {
        self.topology.host_of(rank) == self.host
    }

    /// The rank that speaks for this host.
    pub fn leader(&self) -> usize {
        self.topology.leader_of(self.host)
    }

    pub fn spans_hosts(&self) -> bool {
        self.topology.hosts() > 1
    }

    pub(super) fn group(&self) -> &GroupRecord {
        // SAFETY: nothing else lies at the start of the file.
        unsafe { self.mapping.atomics(0) }
    }

    pub(super) fn record(&self, rank: usize) -> &RankRecord {
        assert!(rank < self.size);
        // SAFETY: the ranks' records follow the group's, and end before the slots.
        unsafe { self.mapping.atomics(size_of::<GroupRecord>() + rank * size_of::<RankRecord>()) }
    }

    /// Claims a range of the file that nobody has had before, and returns its offset.
    pub(super) fn claim(&self, len: u64) -> u64 {
        file_len(self.size) + self.group().segment_bytes.fetch_add(len, Relaxed)
    }

    /// The wake signal that `rank` sleeps on while it waits for messages.
    pub fn message_signal(&self, rank: usize) -> &WakeSignal {
        &self.record(rank).message_signal
    }

    pub fn is_inherited(&self) -> bool {
        self.file.is_inherited()
    }

    /// Whether `rank` has died, has left, or cannot be reached.
    pub fn is_gone(&self, rank: usize) -> bool {
        if self.is_local(rank) {
            self.process_of(rank) != 0 && !self.file.is_held(rank)
        } else {
            self.has_left(rank) || self.is_lost(rank)
        }
    }

    /// Whether `rank` said goodbye, as a process that is killed cannot.
    pub fn has_left(&self, rank: usize) -> bool {
        self.record(rank).left.load(SeqCst) != 0
    }

    pub fn process_of(&self, rank: usize) -> u64 {
        self.record(rank).process.load(Acquire)
    }

    /// The ranks that left a round unfinished.
    pub fn ranks_that_gave_up(&self) -> Vec<usize> {
        (0..self.size).filter(|&rank| self.has_given_up(rank)).collect()
    }

    pub fn has_given_up(&self, rank: usize) -> bool {
        self.record(rank).gave_up.load(SeqCst) != 0
    }

    /// The round that `rank` has reached, or among several hosts the stage.
    fn progress_of(&self, rank: usize) -> u64 {
        if self.spans_hosts() { self.stage_of(rank) } else { self.record(rank).arrived.load(Acquire) }
    }

    /// Whether `rank` has come further than another.
    pub fn is_ahead(&self, rank: usize) -> bool {
        let progress = self.progress_of(rank);
        (0..self.size).any(|other| self.progress_of(other) < progress)
    }

    /// Whether another rank has come further than this one.
    pub fn is_awaited(&self) -> bool {
        (0..self.size).any(|other| self.progress_of(other) > self.progress_of(self.rank))
    }

    /// The last collective that `rank` entered, and when. The text may be garbled if the rank is not at rest.
    pub fn last_signature(&self, rank: usize) -> (u64, String) {
        let [even, odd] = &self.record(rank).signatures;
        let last = if even.posted_ns.load(Relaxed) > odd.posted_ns.load(Relaxed) { even } else { odd };
        let last = self.fresher_signature(rank).unwrap_or(last);
        (last.posted_ns.load(Relaxed), last.text())
    }
}
