//! What lies where in the shared file: the group's record, a record for each rank, the slots, the rings, and then the
//! segments.
#![allow(unsafe_code)]

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::mapping::{Atomics, PAGE};
use super::seqlock::SeqLock;
use super::wake_signal::WakeSignal;

/// The most that a rank hands over in one round. It is small enough that a slot is still in a cache when it is read.
pub const SLOT_BYTES: usize = 256 << 10;
/// The longest description of a collective.
pub const SIGNATURE_BYTES: usize = 240;
pub const RING_BYTES: usize = 256 << 10;
/// With this much for each rank, the report on the largest host still fits in a frame.
pub const STALL_BYTES: usize = 640;
pub const DEADLOCK_BYTES: usize = 2048;

#[repr(C)]
pub struct GroupRecord {
    pub signal: WakeSignal,
    /// The earliest round that a rank gave up on, or 0.
    pub failed_round: AtomicU64,
    pub segment_bytes: AtomicU64,
    pub status: GroupStatus,
}

#[repr(C, align(128))]
pub struct Signature {
    pub posted_ns: AtomicU64,
    len: AtomicU64,
    text: [AtomicU64; SIGNATURE_BYTES / 8],
}

#[repr(C, align(128))]
pub struct RankRecord {
    pub arrived: AtomicU64,
    /// Tells which records, in different channels, belong to one process; 0 until the rank holds its lock.
    pub process: AtomicU64,
    pub gave_up: AtomicU64,
    pub left: AtomicU64,
    pub status: RankStatus,
    pub signatures: [Signature; 2],
    pub message_signal: WakeSignal,
}

// SAFETY: atomic integers and padding.
unsafe impl Atomics for GroupRecord {}
// SAFETY: atomic integers and padding.
unsafe impl Atomics for RankRecord {}

#[repr(C)]
pub struct GroupStatus {
    /// The earliest failed stage, or 0.
    pub failed_stage: AtomicU64,
    /// The last stage that every rank is known to have entered, and its collective.
    pub opened: AtomicU64,
    pub opened_as: Signature,
    pub deadlock: SeqLock<{ DEADLOCK_BYTES / 8 }>,
    /// The longest that any host has; 0 on one host.
    pub link_timeout_ms: AtomicU64,
}

#[repr(C)]
pub struct RankStatus {
    pub stage: AtomicU64,
    pub is_behind: AtomicU64,
    pub died: AtomicU64,
    pub is_unreachable: AtomicU64,
    pub is_aborting: AtomicU64,
    /// Of a rank on this host: how many of its devices still take the results of collectives for good.
    pub unwarned_devices: AtomicU64,
    /// Of a rank on another host: none of them does, since an abort was announced.
    pub is_warned: AtomicU64,
    /// Of a leader: when its last report was written or read here.
    pub heard_ns: AtomicU64,
    /// When the rank was last seen waiting for others.
    pub waited_ns: AtomicU64,
    pub stall: SeqLock<{ STALL_BYTES / 8 }>,
}

impl Signature {
    /// Keeps the first [`SIGNATURE_BYTES`] of `text`.
    pub fn post(&self, text: &[u8], posted_ns: u64) {
        for (word, bytes) in self.text.iter().zip(text.chunks(8)) {
            let mut padded = [0; 8];
            padded[..bytes.len()].copy_from_slice(bytes);
            word.store(u64::from_le_bytes(padded), Relaxed);
        }
        self.len.store(text.len().div_ceil(8) as u64, Relaxed);
        self.posted_ns.store(posted_ns, Relaxed);
    }

    pub fn words(&self) -> impl Iterator<Item = u64> {
        let len = self.len.load(Relaxed) as usize;
        self.text.iter().take(len).map(|word| word.load(Relaxed))
    }

    pub fn text(&self) -> String {
        let bytes: Vec<u8> = self.words().flat_map(u64::to_le_bytes).collect();
        String::from_utf8_lossy(&bytes).trim_end_matches('\0').to_owned()
    }
}

pub fn slots_offset(size: usize) -> usize {
    (size_of::<GroupRecord>() + size * size_of::<RankRecord>()).next_multiple_of(PAGE)
}

pub fn rings_offset(size: usize) -> usize {
    slots_offset(size) + size * 2 * SLOT_BYTES
}

pub fn rings_bytes(size: usize) -> usize {
    size * size * RING_BYTES
}

/// The file's length before any segment.
pub fn file_len(size: usize) -> u64 {
    (rings_offset(size) + rings_bytes(size)) as u64
}
