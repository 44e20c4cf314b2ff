//! A private copy of shared memory, which takes its place in a forked child.
//!
//! Mapping the file privately would not do: the child would see the parent's later writes to every page that it has
//! not written itself.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::RawFd;
use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw};

use super::mapping::Mapping;

/// Copied only if it differs, so that children forked one after the other share their pages.
const PIECE_BYTES: usize = 4 << 10;

/// Stands for the start of one mapping. It takes memory only where something was copied to it.
pub struct Snapshot {
    memory: MmapRaw,
    is_blank: bool,
}

impl Snapshot {
    pub fn new(len: usize) -> Option<Self> {
        let memory = MmapOptions::new().len(len).no_reserve_swap().map_anon().ok()?;
        Some(Self { memory: memory.into(), is_blank: true })
    }

    pub fn len(&self) -> usize {
        self.memory.len()
    }

    /// Brings `ranges` up to date with `original`.
    pub fn update(&mut self, original: &Mapping, ranges: &[Range<usize>]) {
        let is_blank = std::mem::take(&mut self.is_blank);
        for range in ranges {
            assert!(range.end <= self.len(), "{range:?} is outside the snapshot");
            for start in range.clone().step_by(PIECE_BYTES) {
                let piece = start..range.end.min(start + PIECE_BYTES);
                let (source, target) = (original.pointer(&piece), self.memory.as_mut_ptr().wrapping_add(start));
                // SAFETY: both are in bounds, as checked, and in different mappings. The source is read as plain
                // bytes and through no reference, so a reduction that is under way only leaves a mix of values.
                unsafe {
                    if is_blank || libc::memcmp(source.cast(), target.cast(), piece.len()) != 0 {
                        libc::memcpy(target.cast(), source.cast(), piece.len());
                    }
                }
            }
        }
    }
}

/// Cuts a forked child off from the first `len` bytes of a mapping of the shared file.
pub struct Replacement {
    pub original: Arc<Mapping>,
    pub len: usize,
    /// Of `len` bytes; absent if there was no memory for it.
    pub snapshot: Option<Arc<Snapshot>>,
    pub file: RawFd,
    pub offset: u64,
}

impl Replacement {
    /// For the child, which must then never drop `self`: the snapshot's own address is free for other uses.
    pub fn apply(&self) {
        let (start, len) = (self.original.pointer(&(0..self.len)).cast::<libc::c_void>(), self.len);
        let is_moved = self.snapshot.as_ref().is_some_and(|snapshot| {
            let (copy, kind) = (snapshot.memory.as_mut_ptr().cast(), libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED);
            // SAFETY: it replaces a live mapping by one with the same bytes wherever a lease points, and the child has
            // no other thread.
            unsafe { libc::mremap(copy, len, len, kind, start) != libc::MAP_FAILED }
        });
        if !is_moved {
            // The child's writes, at least, must not change its parent's gradients.
            let (access, kind) =
                (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_FIXED | libc::MAP_NORESERVE);
            // SAFETY: it replaces a live mapping by one of the same bytes, at the same address.
            unsafe { libc::mmap(start, len, access, kind, self.file, self.offset as libc::off_t) };
        }
    }
}
