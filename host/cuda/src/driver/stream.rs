//! Streams, and the events that order and time them.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::Arc;

use super::sys::{self, CUevent_flags, CUresult, CUstreamCaptureStatus};
use bucketline_collectives::{Error, Result};

use super::Context;
use super::context::check;

/// One of the trainer's streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamId(usize);

impl StreamId {
    /// The device's default stream.
    pub const DEFAULT: Self = Self(0);

    /// # Safety
    ///
    /// `handle` is a `CUstream` of the device that it is used with, and is never destroyed, as PyTorch's are not.
    pub unsafe fn from_raw(handle: usize) -> Self {
        Self(handle)
    }
}

/// A queue of work on a device: ours, or the trainer's.
#[derive(Clone)]
pub struct Stream {
    pub(crate) context: &'static Context,
    id: StreamId,
    _owned: Option<Arc<Owned>>,
}

struct Owned(&'static Context, usize);

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: this is the last handle. The driver lets queued work finish.
        let _nothing_to_do = self.0.enter(|| unsafe { sys::cuStreamDestroy_v2(self.1 as sys::CUstream) });
    }
}

impl Stream {
    /// A stream of the highest priority, which does not wait for the default stream.
    pub fn new(context: &'static Context) -> Result<Self> {
        let (mut raw, mut least, mut greatest) = (ptr::null_mut(), 0, 0);
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the pointers are to locals.
        unsafe {
            context.call("tell its priorities", || sys::cuCtxGetStreamPriorityRange(&mut least, &mut greatest))?;
            context.call("make a stream", || sys::cuStreamCreateWithPriority(&mut raw, flags, greatest))?;
        }
        Ok(Self { context, id: StreamId(raw as usize), _owned: Some(Arc::new(Owned(context, raw as usize))) })
    }

    /// The trainer's stream `id`. It must not be capturing a graph, whose replays no other rank would hear of.
    pub fn of_trainer(context: &'static Context, id: StreamId) -> Result<Self> {
        let (stream, mut status) =
            (Self { context, id, _owned: None }, CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE);
        // SAFETY: the stream lives, and the pointer is to a local.
        context.call("look at a stream", || unsafe { sys::cuStreamIsCapturing(stream.raw(), &mut status) })?;
        if status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
            return Err(Error::Invalid("bucketline's collectives cannot be captured in a CUDA graph".into()));
        }
        Ok(stream)
    }

    pub fn is(&self, other: &Self) -> bool {
        self.id == other.id
    }

    pub(crate) fn raw(&self) -> sys::CUstream {
        self.id.0 as sys::CUstream
    }

    /// An event that comes when the work queued so far is done.
    pub fn mark(&self) -> Result<Event> {
        self.record(CUevent_flags::CU_EVENT_DISABLE_TIMING)
    }

    /// The same, with its time, which costs the device a little more.
    pub fn timed_mark(&self) -> Result<Event> {
        self.record(CUevent_flags::CU_EVENT_DEFAULT)
    }

    fn record(&self, flags: CUevent_flags) -> Result<Event> {
        let (context, mut raw) = (self.context, ptr::null_mut());
        // SAFETY: the pointer is to a local.
        context.call("make an event", || unsafe { sys::cuEventCreate(&mut raw, flags as u32) })?;
        let event = Event(Arc::new(Recorded(context, raw as usize)));
        // SAFETY: both live.
        context.call("record an event", || unsafe { sys::cuEventRecord(raw, self.raw()) })?;
        Ok(event)
    }

    /// Holds later work back until `event` has come. The host does not wait.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        // SAFETY: both live.
        self.context.call("order two streams", || unsafe { sys::cuStreamWaitEvent(self.raw(), event.raw(), 0) })
    }

    /// Holds later work back until the work that `other` has now is done.
    pub fn follow(&self, other: &Self) -> Result<()> {
        if self.is(other) { Ok(()) } else { self.wait_for(&other.mark()?) }
    }
}

/// A point in a stream.
#[derive(Clone)]
pub struct Event(Arc<Recorded>);

struct Recorded(&'static Context, usize);

impl Drop for Recorded {
    fn drop(&mut self) {
        // SAFETY: this is the last handle. The driver keeps an event until the streams are done with it.
        let _nothing_to_do = self.0.enter(|| unsafe { sys::cuEventDestroy_v2(self.1 as sys::CUevent) });
    }
}

impl Event {
    fn raw(&self) -> sys::CUevent {
        self.0.1 as sys::CUevent
    }

    /// Whether it has come. It does not wait.
    pub fn is_done(&self) -> Result<bool> {
        // SAFETY: the event lives.
        match self.0.0.enter(|| unsafe { sys::cuEventQuery(self.raw()) })? {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => check(status, "finish its work").map(|()| true),
        }
    }

    /// The microseconds from `origin`, or 0 if it came before that. Both must be timed, and have come.
    pub fn us_since(&self, origin: &Self) -> Result<u64> {
        let mut ms = 0.0;
        // SAFETY: both live, and the pointer is to a local.
        self.0.0.call("time an event", || unsafe { sys::cuEventElapsedTime(&mut ms, origin.raw(), self.raw()) })?;
        Ok((f64::from(ms) * 1000.0) as u64)
    }
}
