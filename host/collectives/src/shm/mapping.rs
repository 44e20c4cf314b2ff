//! A mapped range of the shared file.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::slice;

use memmap2::{Advice, MmapOptions, MmapRaw, RemapOptions};

use super::file::SharedFile;
use crate::Result;
use crate::error::failed_to;

/// Offsets in the file are multiples of this, the largest page size in use.
pub const PAGE: usize = 64 << 10;

/// A type that several processes may use at once through `&`.
///
/// # Safety
/// It must consist of atomic integers alone, so that any bytes are valid and any change is allowed.
pub unsafe trait Atomics {}

pub struct Mapping(MmapRaw);

impl Mapping {
    pub fn new(file: &SharedFile, offset: u64, len: usize) -> Result<Self> {
        let mapped = MmapOptions::new().offset(offset).len(len).map_raw(file.as_fd().as_raw_fd());
        mapped.map(Self).map_err(failed_to(&format!("map {len} bytes of shared memory")))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Makes it at least `len` bytes long. It may move, and keeps the pages that it has mapped.
    pub fn grow_to(&mut self, len: usize) -> Result<()> {
        if len <= self.len() {
            return Ok(());
        }
        // SAFETY: `&mut` rules out any slice of it, and pages beyond the file's end are never touched.
        let grown = unsafe { self.0.remap(len, RemapOptions::new().may_move(true)) };
        grown.map_err(failed_to(&format!("map {len} bytes of shared memory")))
    }

    /// Dumping a range that was never used would back it with memory.
    pub fn leave_out_of_core_dumps(&self) {
        let _ = self.0.advise(Advice::DontDump);
    }

    /// Maps the pages of `range` in one call, which costs a fraction of a fault for each. Old kernels leave it to
    /// those.
    pub fn populate(&self, range: &Range<usize>) {
        let _ = self.0.advise_range(Advice::PopulateWrite, range.start, range.len());
    }

    /// The start of `range`, which is checked to lie inside.
    pub fn pointer(&self, range: &Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= self.len(), "{range:?} is outside the mapping");
        self.0.as_mut_ptr().wrapping_add(range.start)
    }

    /// The `T` at `offset`.
    ///
    /// # Safety
    /// Those bytes must only ever be accessed as this `T`.
    pub unsafe fn atomics<T: Atomics>(&self, offset: usize) -> &T {
        let pointer = self.pointer(&(offset..offset + size_of::<T>())).cast::<T>();
        assert!(pointer.is_aligned());
        // SAFETY: in bounds and aligned, as checked; valid and shareable, by `Atomics` and the caller's promise.
        unsafe { &*pointer }
    }

    /// # Safety
    /// No process may write to `range` while the slice lives.
    pub unsafe fn bytes(&self, range: Range<usize>) -> &[u8] {
        // SAFETY: in bounds, as checked; unchanging, as the caller promises.
        unsafe { slice::from_raw_parts(self.pointer(&range), range.len()) }
    }

    /// # Safety
    /// Nothing else in any process may access `range` while the slice lives.
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn bytes_mut(&self, range: Range<usize>) -> &mut [u8] {
        // SAFETY: in bounds, as checked; exclusive, as the caller promises.
        unsafe { slice::from_raw_parts_mut(self.pointer(&range), range.len()) }
    }
}
