//! Host memory that a device copies to and from.
#![allow(unsafe_code)]

use std::ptr::{self, NonNull};

use super::sys;
use bucketline_collectives::{Error, Result};

use super::{Context, Event, Span, Stream};

pub(super) fn allocate(context: &Context, len: usize) -> Result<NonNull<u8>> {
    let (mut start, flags) = (ptr::null_mut(), sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP);
    // SAFETY: the pointer is to a local.
    context.call("pin host memory", || unsafe { sys::cuMemHostAlloc(&mut start, len, flags) })?;
    NonNull::new(start.cast()).ok_or_else(|| Error::Internal("the driver pinned no memory".into()))
}

/// A buffer that device memory is copied through.
pub struct Pinned {
    context: &'static Context,
    start: NonNull<u8>,
    len: usize,
    /// The end of the last copy, which may still be under way.
    last_copy: Option<Event>,
}

// SAFETY: the memory belongs to no thread.
unsafe impl Send for Pinned {}

impl Pinned {
    pub fn new(context: &'static Context, len: usize) -> Result<Self> {
        let start = allocate(context, len.max(1))?;
        // SAFETY: it was just allocated.
        unsafe { start.write_bytes(0, len) };
        Ok(Self { context, start, len, last_copy: None })
    }

    pub fn capacity(&self) -> usize {
        self.len
    }

    /// Queues a copy of `source` into its start, and returns that copy's end.
    pub fn fill(&mut self, stream: &Stream, source: Span<'_>) -> Result<Event> {
        let start = self.start.as_ptr().cast();
        // SAFETY: `copy` checks the length, and `bytes` keeps the host away meanwhile.
        self.copy(stream, source, || unsafe {
            sys::cuMemcpyDtoHAsync_v2(start, source.address(), source.len(), stream.raw())
        })
    }

    /// Queues a copy of its start into `target`, and returns that copy's end.
    pub fn drain(&mut self, stream: &Stream, target: Span<'_>) -> Result<Event> {
        let start = self.start.as_ptr().cast();
        // SAFETY: as above.
        self.copy(stream, target, || unsafe {
            sys::cuMemcpyHtoDAsync_v2(target.address(), start, target.len(), stream.raw())
        })
    }

    fn copy(&mut self, stream: &Stream, span: Span<'_>, copy: impl FnOnce() -> sys::CUresult) -> Result<Event> {
        assert!(span.len() <= self.len);
        self.last_copy.iter().try_for_each(|last| stream.wait_for(last))?;
        if !span.is_empty() {
            self.context.call("copy between the host and the device", copy)?;
        }
        Ok(self.last_copy.insert(stream.mark()?).clone())
    }

    /// Its contents, unless a copy is under way.
    pub fn bytes(&mut self) -> Result<&mut [u8]> {
        if !self.is_idle()? {
            return Err(Error::Internal("pinned memory was read during a copy".into()));
        }
        // SAFETY: the memory is initialised, no copy is under way, and starting one needs this borrow back.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) })
    }

    fn is_idle(&self) -> Result<bool> {
        self.last_copy.as_ref().map_or(Ok(true), Event::is_done)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // After an interrupt a copy may still be queued, and then the memory is better lost.
        if self.is_idle().unwrap_or(false) {
            // SAFETY: it came from `cuMemHostAlloc`, and nothing uses it.
            let _nothing_to_do = self.context.enter(|| unsafe { sys::cuMemFreeHost(self.start.as_ptr().cast()) });
        }
    }
}
