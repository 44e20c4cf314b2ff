//! Buffers that one rank owns and lends to the others for the length of a collective.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde::{Deserialize, Serialize};

use super::arena::Block;
use super::header::SharedHeader;
use super::mapping::{Mapping, PAGE};
use crate::{Error, Result};

/// What a segment and its leases keep alive.
struct Memory {
    block: Block,
    header: Arc<SharedHeader>,
    backing: Backing,
    has_segment: AtomicBool,
}

impl Drop for Memory {
    fn drop(&mut self) {
        let SharedHeader { arena, file, .. } = &*self.header;
        // A forked child must not wipe its parent's gradients.
        if !file.is_inherited() {
            match self.backing {
                Backing::AtOnce => arena.free(&self.block),
                Backing::OnTouch => arena.free_at_once(file, &self.block),
            }
        }
    }
}

/// See [`ChannelQueue::trim`](crate::ChannelQueue::trim).
pub fn trim(header: &SharedHeader) {
    if !header.is_inherited() {
        header.arena.trim(&header.file);
    }
}

/// When a [`Segment`] takes its memory, and gives it back.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Backing {
    /// When it is made, so that a shortage is an error there; and at the first trim after it is freed.
    AtOnce,
    /// Page by page, as it is written; and when it is freed.
    OnTouch,
}

/// A buffer that the other ranks can work on directly.
pub struct Segment {
    memory: Arc<Memory>,
    len: usize,
    was_lent: bool,
}

/// Keeps a range of a [`Segment`]'s memory alive for something outside Rust's borrow rules, such as a tensor. A forked
/// child has a copy of those bytes.
#[derive(Clone)]
pub struct Lease {
    range: Arc<Range<usize>>,
    /// Dropped last, so that the arena finds the range gone.
    memory: Leased,
}

#[derive(Clone)]
struct Leased(Arc<Memory>);

impl Segment {
    pub(crate) fn new(header: &Arc<SharedHeader>, len: usize, backing: Backing) -> Result<Self> {
        let block = header.arena.take(&header.file, len, |len| header.claim(len))?;
        let memory = Memory { block, header: Arc::clone(header), backing, has_segment: true.into() };
        let segment = Self { memory: Arc::new(memory), len, was_lent: false };
        // The last byte is always reserved, since that is what makes the file long enough.
        let unreserved = if backing == Backing::AtOnce { 0 } else { len.saturating_sub(1) };
        let (block, reserved) = (&segment.memory.block, segment.place_of(&(unreserved..len)));
        header.file.reserve(block.region + reserved.start as u64, reserved.len() as u64)?;
        block.mapping.populate(&reserved);
        Ok(segment)
    }

    /// Where `range`, which is checked to lie inside, is in the region.
    fn place_of(&self, range: &Range<usize>) -> Range<usize> {
        assert!(range.start <= range.end && range.end <= self.len, "{range:?} is outside the segment");
        shifted(range, self.memory.block.start)
    }

    /// The contents.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: other ranks write only during a loan, which borrows the segment mutably.
        unsafe { self.memory.block.mapping.bytes(self.place_of(&(0..self.len))) }
    }

    /// The contents, for writing.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, no other segment has these bytes, and a lease hands out no reference.
        unsafe { self.memory.block.mapping.bytes_mut(self.place_of(&(0..self.len))) }
    }

    /// A lease on `range`.
    pub fn lease(&self, range: Range<usize>) -> Lease {
        assert!(range.start <= range.end && range.end <= self.len, "{range:?} is outside the segment");
        Lease { range: self.memory.block.leases.add(range), memory: Leased(Arc::clone(&self.memory)) }
    }

    /// Whether any lease is alive.
    pub fn is_leased(&self) -> bool {
        Arc::strong_count(&self.memory) > 1
    }

    /// The ranges of the leases that are alive.
    pub fn leased(&self) -> Vec<Range<usize>> {
        self.memory.block.leases.alive()
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        let Memory { block, header, has_segment, .. } = &*self.memory;
        // The arena's lock may have been held at the fork.
        if !header.is_inherited() {
            has_segment.store(false, Ordering::Release);
            header.arena.end_segment(block);
        }
    }
}

impl Lease {
    /// The leased bytes. They stay valid while the lease lives, and change when the segment is written or reduced.
    pub fn as_raw(&self) -> *mut [u8] {
        let block = &self.memory.0.block;
        std::ptr::slice_from_raw_parts_mut(block.mapping.pointer(&shifted(&self.range, block.start)), self.range.len())
    }
}

impl Drop for Leased {
    fn drop(&mut self) {
        let Memory { block, header, has_segment, .. } = &*self.0;
        if !has_segment.load(Ordering::Acquire) && !header.is_inherited() {
            header.arena.end_lease(block);
        }
    }
}

/// A rank's word that it leaves a segment to the others until the next round.
#[derive(Serialize, Deserialize)]
pub struct Loan {
    region: u64,
    start: usize,
    is_first: bool,
    /// Earlier regions that the others can unmap.
    retired: Vec<u64>,
}

impl Loan {
    pub fn of(segment: &mut Segment) -> Self {
        let is_first = !std::mem::replace(&mut segment.was_lent, true);
        let Memory { block, header, .. } = &*segment.memory;
        Self { region: block.region, start: block.start, is_first, retired: header.arena.take_retired() }
    }
}

/// This rank's mappings of the other ranks' regions, kept because mapping anew costs a fault for each page.
#[derive(Default)]
pub struct PeerSegments(HashMap<u64, Mapping>);

impl PeerSegments {
    /// Maps the other ranks' `loans`, which are as long as `own`, and calls `work` for each of `ranges` with that range
    /// of every rank's segment. No two ranks may pass overlapping ranges.
    pub fn work_on(
        &mut self,
        own: &mut Segment,
        loans: &[Loan],
        ranges: &[Range<usize>],
        mut work: impl FnMut(&mut dyn Iterator<Item = &mut [u8]>),
    ) -> Result<()> {
        assert!(ranges.iter().all(|range| range.end <= own.len), "a range is outside the segment");
        let Memory { block, header, .. } = &*own.memory;
        for loan in loans.iter().filter(|loan| loan.region != block.region) {
            loan.retired.iter().for_each(|region| drop(self.0.remove(region)));
            // Only as much of a region as is in use, to spare the address space.
            let len = loan.start.saturating_add(own.len).checked_next_multiple_of(PAGE);
            let len = len.ok_or_else(|| Error::Internal("a rank lent memory that cannot exist".into()))?.max(PAGE);
            let mapping = match self.0.entry(loan.region) {
                Entry::Vacant(entry) => entry.insert(Mapping::new(&header.file, loan.region, len)?),
                Entry::Occupied(entry) => entry.into_mut(),
            };
            mapping.grow_to(len)?;
            if loan.is_first {
                ranges.iter().for_each(|range| mapping.populate(&shifted(range, loan.start)));
            }
        }
        let place = |loan: &Loan| (self.0.get(&loan.region).unwrap_or(&block.mapping), loan.start);
        let places: Vec<_> = loans.iter().map(place).collect();
        for range in ranges {
            // SAFETY: the segments are distinct, their owners have lent them, and this range is this rank's alone.
            work(&mut places.iter().map(|(mapping, start)| unsafe { mapping.bytes_mut(shifted(range, *start)) }));
        }
        Ok(())
    }
}

fn shifted(range: &Range<usize>, by: usize) -> Range<usize> {
    range.start + by..range.end + by
}
