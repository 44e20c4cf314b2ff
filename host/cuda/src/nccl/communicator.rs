//! A communicator's life.
//!
//! It is a blocking one, as PyTorch's are: on any other, NCCL starts a thread for each collective. A call then returns
//! once its kernel is queued, but the first of its kind also connects the ranks, and waits for them.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use bucketline_collectives::{Error, Pending, Result};
use cudarc::nccl::sys::{ncclComm_t, ncclUniqueId};
use parking_lot::RwLock;

use super::Calls;
use super::library::{Nccl, SUCCESS, nccl};
use crate::driver::{Context, Stream};

/// A call that has not returned after this is waiting for another rank.
const TIME_TO_RETURN: Duration = Duration::from_secs(1);
/// After this, a communicator is left to end in the background.
const TIME_TO_END: Duration = Duration::from_secs(5);

/// What must be equal for two ranks to hold the same communicator, at the same point of its life.
pub type Identity = (Vec<u8>, u64);

pub struct Communicator {
    nccl: &'static Nccl,
    pub context: &'static Context,
    pub rank: usize,
    pub size: usize,
    id: Vec<u8>,
    raw: usize,
    groups: AtomicU64,
    has_ended: AtomicBool,
    /// Is read during every call.
    in_use: RwLock<()>,
}

impl Communicator {
    /// Meets the other ranks. It never returns if one of them does not come.
    pub fn connect(context: &'static Context, id: Vec<u8>, rank: usize, size: usize) -> Result<Self> {
        let internal =
            bytemuck::try_pod_read_unaligned(&id).map_err(|_| Error::Internal("NCCL's id is garbled".into()))?;
        let (nccl, mut raw) = (nccl()?, ptr::null_mut());
        nccl.check(context.enter(|| nccl.init_blocking(&mut raw, ncclUniqueId { internal }, rank, size))?)?;
        let (groups, has_ended, in_use) = Default::default();
        let communicator = Self { nccl, context, rank, size, id, raw: raw as usize, groups, has_ended, in_use };
        communicator.await_progress().map(|()| communicator)
    }

    pub fn identity(&self) -> Identity {
        (self.id.clone(), self.groups())
    }

    /// How many groups of calls it has been given.
    pub fn groups(&self) -> u64 {
        self.groups.load(Relaxed)
    }

    fn with<T>(&self, work: impl FnOnce(ncclComm_t) -> Result<T>) -> Result<T> {
        self.context.enter(|| {
            let _in_use = self.in_use.read_recursive();
            if self.has_ended.load(Relaxed) { Err(Error::Closed) } else { work(self.raw as ncclComm_t) }
        })?
    }

    /// Whether the last call has taken effect. Fails if NCCL has noticed an error, in that call or since.
    pub fn is_ready(&self) -> Result<bool> {
        self.with(|raw| {
            let mut status = SUCCESS;
            // SAFETY: the communicator lives during `with`, and the pointer is to a local.
            self.nccl.check(unsafe { (self.nccl.ncclCommGetAsyncError)(raw, &mut status) })?;
            self.nccl.check(status).map(|()| status == SUCCESS)
        })
    }

    /// There is only something to wait for if `NCCL_COMM_BLOCKING=0` has overruled the config.
    fn await_progress(&self) -> Result<()> {
        while !self.is_ready()? {
            std::thread::yield_now();
        }
        Ok(())
    }

    /// Queues `calls` on `stream` as one group.
    pub fn group(&self, stream: &Stream, calls: impl FnOnce(&Calls<'_>) -> Result<()>) -> Result<()> {
        self.groups.fetch_add(1, Relaxed);
        let status = self.with(|raw| {
            // SAFETY: it only counts the depth of groups on this thread.
            self.nccl.check(unsafe { (self.nccl.ncclGroupStart)() })?;
            let made = calls(&Calls { nccl: self.nccl, raw, stream });
            // SAFETY: it ends the group that was started, whose communicator still lives.
            let status = unsafe { (self.nccl.ncclGroupEnd)() };
            made.and(self.nccl.check(status)).map(|()| status)
        })?;
        if status == SUCCESS { Ok(()) } else { self.await_progress() }
    }

    /// Sends what its finished kernels have left in the network's buffers, which an abort would lose, and frees it.
    pub fn close(&self) {
        self.end(self.nccl.ncclCommDestroy);
    }

    /// Ends its kernels, finished or not, and frees it.
    pub fn abort(&self) {
        self.end(self.nccl.ncclCommAbort);
    }

    /// Either `call` may wait for other ranks, and for every kernel on the device. So it runs on a thread of its own.
    fn end(&self, call: unsafe extern "C" fn(ncclComm_t) -> c_int) {
        let (context, raw) = (self.context, self.raw);
        if context.is_inherited() || self.has_ended.swap(true, Relaxed) {
            return;
        }
        drop(self.in_use.try_write_for(TIME_TO_RETURN));
        // SAFETY: no call will follow. One that is still in progress waits for a lost rank, and only an abort from
        // another thread can end that; PyTorch's watchdog relies on the same.
        let end = move || drop(context.enter(|| unsafe { call(raw as ncclComm_t) }));
        match Pending::spawn(end) {
            Ok(ending) => drop(ending.wait(TIME_TO_END)),
            Err(_) => end(),
        }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.abort();
    }
}
