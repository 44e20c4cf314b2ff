//! Buffers that one rank owns and lends to the others for the length of a collective.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::board::Board;
use super::mapping::{Mapping, PAGE};
use super::remnant::Remnant;
use crate::Result;
use crate::forks::InForks;

pub(super) struct Memory {
    /// Dropped first, while the mapping and the file are still there.
    _private_in_forks: InForks,
    board: Arc<Board>,
    id: u64,
    offset: u64,
    backing: Backing,
    mapping: Mapping,
}

impl Memory {
    fn map(board: &Arc<Board>, len: usize, backing: Backing) -> Result<Self> {
        let offset = board.space.lock().take(len as u64, |len| board.claim(len));
        let mapping = Mapping::new(&board.file, offset, len)?;
        let (start, fd) = (mapping.pointer(&(0..len)).expose_provenance(), board.file.as_fd().as_raw_fd());
        // A child's tensors lie here as its parent's do, so its writes would change the parent's gradients.
        let make_private = move || {
            let (access, kind) =
                (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_FIXED | libc::MAP_NORESERVE);
            // SAFETY: it replaces a live mapping by one of the same bytes, at the same address.
            unsafe { libc::mmap(start as *mut _, len, access, kind, fd, offset as libc::off_t) };
        };
        let (board, id) = (Arc::clone(board), board.next_segment_id());
        Ok(Self { _private_in_forks: InForks::run(make_private), board, id, offset, backing, mapping })
    }

    pub fn len(&self) -> usize {
        self.mapping.len()
    }

    /// Gives back the memory of `range`, which then reads as zeros.
    pub fn release(&self, range: Range<usize>) {
        self.board.file.release(self.offset + range.start as u64..self.offset + range.end as u64);
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // A forked child must not wipe its parent's gradients.
        if !self.board.is_inherited() {
            match self.backing {
                Backing::AtOnce => self.board.space.lock().free(self.offset..self.offset + self.len() as u64),
                Backing::OnTouch => self.release(0..self.len()),
            }
        }
    }
}

/// See [`Lane::trim`](crate::Lane::trim).
pub fn trim(board: &Board) {
    if !board.is_inherited() {
        board.remnants.lock().retain_mut(Remnant::shrink);
        let freed = board.space.lock().trim();
        freed.into_iter().for_each(|range| board.file.release(range));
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
    /// The ranges of its leases, some of which have ended.
    leased: Mutex<Vec<Weak<Range<usize>>>>,
}

/// Keeps a range of a [`Segment`]'s memory alive for something outside Rust's borrow rules, such as a tensor.
#[derive(Clone)]
pub struct Lease {
    range: Arc<Range<usize>>,
    memory: Arc<Memory>,
}

impl Segment {
    pub(crate) fn new(board: &Arc<Board>, len: usize, backing: Backing) -> Result<Self> {
        let mapped = len.max(1).next_multiple_of(PAGE);
        let memory = Memory::map(board, mapped, backing)?;
        // The last page is always reserved, since that is what makes the file long enough.
        let unreserved = if backing == Backing::AtOnce { 0 } else { mapped - PAGE };
        board.file.reserve(memory.offset + unreserved as u64, (mapped - unreserved) as u64)?;
        memory.mapping.populate(&(unreserved..mapped));
        Ok(Self { memory: Arc::new(memory), len, leased: Mutex::default() })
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
        let (range, mut leased) = (Arc::new(range), self.leased.lock());
        if leased.len() == leased.capacity() {
            leased.retain(|range| range.strong_count() > 0);
            let alive = leased.len();
            leased.reserve(alive);
        }
        leased.push(Arc::downgrade(&range));
        Lease { range, memory: Arc::clone(&self.memory) }
    }

    /// Whether any lease is alive.
    pub fn is_leased(&self) -> bool {
        Arc::strong_count(&self.memory) > 1
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        let Memory { board, id, .. } = &*self.memory;
        // Its locks may have been held at the fork.
        if board.is_inherited() {
            return;
        }
        // Among several hosts nothing is lent.
        if !board.spans_hosts() {
            board.retired.lock().push(*id);
        }
        if self.is_leased() {
            let leased = std::mem::take(self.leased.get_mut());
            board.remnants.lock().push(Remnant::new(Arc::downgrade(&self.memory), leased));
        }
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
