//! Buffers that one rank owns and lends to the others for the length of a collective.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::board::Board;
use super::mapping::{Mapping, PAGE};
use crate::Result;

struct Memory {
    board: Arc<Board>,
    id: u64,
    offset: u64,
    backing: Backing,
    mapping: Mapping,
}

impl Drop for Memory {
    fn drop(&mut self) {
        // A forked child must not wipe its parent's gradients.
        if !self.board.is_inherited() {
            let range = self.offset..self.offset + self.mapping.len() as u64;
            match self.backing {
                Backing::AtOnce => self.board.space.lock().free(range),
                Backing::OnTouch => self.board.file.release(range),
            }
            // Among several hosts nothing is lent.
            if !self.board.spans_hosts() {
                self.board.retired.lock().push(self.id);
            }
        }
    }
}

/// Gives back the memory of freed segments.
pub fn trim(board: &Board) {
    let freed = board.space.lock().trim();
    freed.into_iter().for_each(|range| board.file.release(range));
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
}

/// Keeps a [`Segment`]'s memory alive for something outside Rust's borrow rules, such as a tensor.
#[derive(Clone)]
pub struct Lease {
    memory: Arc<Memory>,
    range: Range<usize>,
}

impl Segment {
    pub(crate) fn new(board: &Arc<Board>, len: usize, backing: Backing) -> Result<Self> {
        let mapped = len.max(1).next_multiple_of(PAGE);
        let offset = board.space.lock().take(mapped as u64, |len| board.claim(len));
        let id = board.next_segment_id();
        let memory = Memory {
            mapping: Mapping::new(&board.file, offset, mapped)?,
            board: Arc::clone(board),
            id,
            offset,
            backing,
        };
        // The last page is always reserved, since that is what makes the file long enough.
        let unreserved = if backing == Backing::AtOnce { 0 } else { mapped - PAGE };
        board.file.reserve(offset + unreserved as u64, (mapped - unreserved) as u64)?;
        memory.mapping.populate(&(unreserved..mapped));
        Ok(Self { memory: Arc::new(memory), len })
    }

    /// The contents.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: other ranks write only during a loan, which borrows the segment mutably.
        unsafe { self.memory.mapping.bytes(0..self.len) }
    }

    /// The contents, for writing.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and a lease hands out no reference.
        unsafe { self.memory.mapping.bytes_mut(0..self.len) }
    }

    /// A lease on `range`.
    pub fn lease(&self, range: Range<usize>) -> Lease {
        Lease { memory: Arc::clone(&self.memory), range }
    }

    /// Whether any lease is alive.
    pub fn is_leased(&self) -> bool {
        Arc::strong_count(&self.memory) > 1
    }
}

impl Lease {
    /// The leased bytes. They stay valid while the lease lives, and change when the segment is written or reduced.
    pub fn as_raw(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.memory.mapping.pointer(&self.range), self.range.len())
    }
}

/// A rank's word that it leaves a segment to the others until the next round.
#[derive(Serialize, Deserialize)]
pub struct Loan {
    id: u64,
    offset: u64,
    len: usize,
    /// Earlier segments that the others can unmap.
    retired: Vec<u64>,
}

impl Loan {
    pub fn of(segment: &mut Segment) -> Self {
        let Memory { board, id, offset, mapping, .. } = &*segment.memory;
        Self { id: *id, offset: *offset, len: mapping.len(), retired: std::mem::take(&mut board.retired.lock()) }
    }
}

/// This rank's mappings of lent segments, kept because mapping anew costs a fault for each page.
#[derive(Default)]
pub struct PeerSegments(HashMap<u64, Mapping>);

impl PeerSegments {
    /// Maps the other ranks' `loans`, and calls `work` for each of `ranges` with that range of every rank's segment.
    /// No two ranks may pass overlapping ranges.
    pub fn work_on(
        &mut self,
        own: &mut Segment,
        loans: &[Loan],
        ranges: &[Range<usize>],
        mut work: impl FnMut(&mut dyn Iterator<Item = &mut [u8]>),
    ) -> Result<()> {
        let board = &own.memory.board;
        for loan in loans.iter().filter(|loan| loan.id != own.memory.id) {
            loan.retired.iter().for_each(|id| drop(self.0.remove(id)));
            if let Entry::Vacant(entry) = self.0.entry(loan.id) {
                let mapping = entry.insert(Mapping::new(&board.file, loan.offset, loan.len)?);
                ranges.iter().for_each(|range| mapping.populate(range));
            }
        }
        let mappings: Vec<_> = loans.iter().map(|loan| self.0.get(&loan.id).unwrap_or(&own.memory.mapping)).collect();
        for range in ranges {
            // SAFETY: the segments are distinct, their owners have lent them, and this range is this rank's alone.
            work(&mut mappings.iter().map(|mapping| unsafe { mapping.bytes_mut(range.clone()) }));
        }
        Ok(())
    }
}
