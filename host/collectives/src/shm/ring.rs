//! A byte queue for each ordered pair of ranks. A pair's memory is only taken once it talks.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::header::SharedHeader;
use super::layout::{RING_BYTES, rings_bytes, rings_offset};
use super::mapping::{Atomics, Mapping};
use crate::Result;

const CAPACITY: usize = RING_BYTES - size_of::<Cursors>();

#[repr(C, align(128))]
struct Cursor(AtomicU64);

/// Bytes since the beginning; only the writer moves the one, and only the reader the other.
#[repr(C)]
struct Cursors {
    written: Cursor,
    read: Cursor,
}

// SAFETY: atomic integers and padding.
unsafe impl Atomics for Cursors {}

/// This rank's ends of the rings to and from each rank. A channel's rings may be opened once only.
pub fn open_rings(header: &SharedHeader) -> Result<Vec<(RingWriter, RingReader)>> {
    let mapping = Arc::new(Mapping::new(&header.file, rings_offset(header.size) as u64, rings_bytes(header.size))?);
    let ring = |from, to| Ring { mapping: Arc::clone(&mapping), offset: (from * header.size + to) * RING_BYTES };
    Ok((0..header.size)
        .map(|peer| (RingWriter(ring(header.rank, peer)), RingReader(ring(peer, header.rank))))
        .collect())
}

struct Ring {
    mapping: Arc<Mapping>,
    offset: usize,
}

impl Ring {
    fn cursors(&self) -> &Cursors {
        // SAFETY: a ring starts with its cursors, and its bytes follow them.
        unsafe { self.mapping.atomics(self.offset) }
    }

    fn filled(&self) -> usize {
        let Cursors { written, read } = self.cursors();
        (written.0.load(Acquire).wrapping_sub(read.0.load(Acquire)) as usize).min(CAPACITY)
    }

    /// Calls `copy` for the one or two pieces that hold `len` bytes from `cursor`, each as a range of the mapping and
    /// a range of those bytes, then moves the cursor past them.
    fn advance(&self, cursor: &Cursor, len: usize, mut copy: impl FnMut(Range<usize>, Range<usize>)) {
        let (base, position) = (self.offset + size_of::<Cursors>(), cursor.0.load(Relaxed));
        let start = (position % CAPACITY as u64) as usize;
        let before_wrap = len.min(CAPACITY - start);
        copy(base + start..base + start + before_wrap, 0..before_wrap);
        copy(base..base + len - before_wrap, before_wrap..len);
        cursor.0.store(position + len as u64, Release);
    }
}

pub struct RingWriter(Ring);
pub struct RingReader(Ring);

impl RingWriter {
    pub fn room(&self) -> usize {
        CAPACITY - self.0.filled()
    }

    /// Writes as much of `bytes` as there is room for, and returns how much that was.
    pub fn write(&mut self, bytes: &[u8]) -> usize {
        let len = bytes.len().min(self.room());
        self.0.advance(&self.0.cursors().written, len, |shared, own| {
            // SAFETY: the reader is done with these bytes, and cannot see them until the cursor moves.
            unsafe { self.0.mapping.bytes_mut(shared) }.copy_from_slice(&bytes[own]);
        });
        len
    }
}

impl RingReader {
    pub fn available(&self) -> usize {
        self.0.filled()
    }

    /// Fills as much of `bytes` as has arrived, and returns how much that was.
    pub fn read(&mut self, bytes: &mut [u8]) -> usize {
        let len = bytes.len().min(self.available());
        self.0.advance(&self.0.cursors().read, len, |shared, own| {
            // SAFETY: the writer is done with these bytes, and cannot reuse them until the cursor moves.
            bytes[own].copy_from_slice(unsafe { self.0.mapping.bytes(shared) });
        });
        len
    }
}
