//! Device memory: ours, and the trainer's.
//!
//! Ours belongs to one stream at a time, on which it is used and in whose order it is freed. The trainer's is touched
//! on the trainer's streams, or kept alive until the work is done.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use super::sys::{self, CUresult};
use bucketline_collectives::Result;

use super::context::{check, make_room};
use super::{Event, Stream, StreamId};

/// Bytes on a device, borrowed while work on them is queued.
#[derive(Clone, Copy)]
pub struct Span<'a> {
    address: u64,
    len: usize,
    owner: PhantomData<&'a ()>,
}

impl Span<'_> {
    pub(crate) fn address(self) -> u64 {
        self.address
    }

    /// In bytes.
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// Panics if `range` is not within it.
    pub fn part(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len, "{range:?} is outside {} bytes", self.len);
        Self { address: self.address + range.start as u64, len: range.len(), ..self }
    }

    /// Its first bytes, in parts of these `lengths`.
    pub fn cut(self, lengths: impl Iterator<Item = usize>) -> Vec<Self> {
        let next = |end: &mut usize, len| {
            *end += len;
            Some(self.part(*end - len..*end))
        };
        lengths.scan(0, next).collect()
    }

    pub(crate) fn overlaps(self, other: Span<'_>) -> bool {
        self.address.max(other.address) < (self.address + self.len as u64).min(other.address + other.len as u64)
    }

    /// One span over `parts`, if they are equally long and each follows the one before.
    pub fn joined(parts: &[Self]) -> Option<Self> {
        let first = *parts.first()?;
        let follows = |pair: &[Self]| pair[1].len == first.len && pair[1].address == pair[0].address + first.len as u64;
        parts.windows(2).all(follows).then_some(Self { len: first.len * parts.len(), ..first })
    }
}

/// Some of the trainer's device memory, kept alive.
#[derive(Clone)]
pub struct DeviceSlice {
    address: u64,
    len: usize,
    stream: StreamId,
    _owner: Arc<dyn Send + Sync>,
}

impl DeviceSlice {
    /// # Safety
    ///
    /// `owner` keeps `len` bytes at `address` allocated on the device that this is used with, and they are ready for
    /// work that is queued on `stream` from now on.
    pub unsafe fn new(address: u64, len: usize, stream: StreamId, owner: Arc<dyn Send + Sync>) -> Self {
        Self { address, len, stream, _owner: owner }
    }

    /// Its length in bytes.
    pub fn bytes(&self) -> usize {
        self.len
    }

    /// The stream that it is ready on.
    pub fn stream(&self) -> StreamId {
        self.stream
    }

    pub(crate) fn span(&self) -> Span<'_> {
        Span { address: self.address, len: self.len, owner: PhantomData }
    }
}

/// Memory from our pool, with any contents.
pub struct Memory {
    address: u64,
    len: usize,
    stream: Stream,
}

impl Memory {
    pub(crate) fn new(stream: &Stream, len: usize) -> Result<Self> {
        let (context, mut address) = (stream.context, 0);
        if len > 0 {
            let mut allocate = || {
                // SAFETY: the pool and the stream live, and the pointer is to a local.
                context
                    .enter(|| unsafe { sys::cuMemAllocFromPoolAsync(&mut address, len, context.pool(), stream.raw()) })
            };
            let mut status = allocate()?;
            if status == CUresult::CUDA_ERROR_OUT_OF_MEMORY && make_room() {
                status = allocate()?;
            }
            if status != CUresult::CUDA_SUCCESS {
                check(status, &format!("allocate {len} bytes"))?;
            }
        }
        Ok(Self { address, len, stream: stream.clone() })
    }

    pub(crate) fn zeroed(stream: &Stream, len: usize) -> Result<Self> {
        let memory = Self::new(stream, len)?;
        if len > 0 {
            // SAFETY: it was just allocated on this stream.
            let clear = || unsafe { sys::cuMemsetD8Async(memory.address, 0, len, stream.raw()) };
            stream.context.call("clear memory", clear)?;
        }
        Ok(memory)
    }

    /// For work on its own stream.
    pub fn span(&self) -> Span<'_> {
        Span { address: self.address, len: self.len, owner: PhantomData }
    }

    pub(crate) fn address(&self) -> u64 {
        self.address
    }

    pub(crate) fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Hands it to `stream`, once `last_use` has come.
    pub(crate) fn move_to(&mut self, stream: &Stream, last_use: &Event) -> Result<()> {
        stream.wait_for(last_use)?;
        self.stream = stream.clone();
        Ok(())
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if self.len > 0 {
            // SAFETY: all work on it is on this stream, or was waited for by it.
            let _nothing_to_do =
                self.stream.context.enter(|| unsafe { sys::cuMemFreeAsync(self.address, self.stream.raw()) });
        }
    }
}

impl Stream {
    /// Panics if the lengths differ.
    pub(crate) fn copy(&self, source: Span<'_>, target: Span<'_>) -> Result<()> {
        assert_eq!(source.len, target.len);
        if source.is_empty() {
            return Ok(());
        }
        // SAFETY: both are device memory of that length.
        self.context.call("copy", || unsafe {
            sys::cuMemcpyDtoDAsync_v2(target.address, source.address, source.len, self.raw())
        })
    }
}
