//! A communicator's life. One thread may abort it while another uses it.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::mpsc;
use std::time::Duration;
use std::{ptr, thread};

use bucketline_collectives::{Error, Result};
use cudarc::nccl::sys::{ncclComm_t, ncclConfig_t, ncclUniqueId};
use parking_lot::Mutex;

use super::Calls;
use super::library::{IN_PROGRESS, Nccl, SUCCESS, nccl};
use crate::driver::{Context, Stream};

/// The release whose `ncclConfig_t` is declared. Other releases take the fields that they share with it.
const CONFIG_VERSION: u32 = 22600;
const CONFIG_MAGIC: u32 = 0xcafe_beef;
const UNSET: c_int = c_int::MIN;
/// After this, a communicator is left to end in the background.
const TIME_TO_END: Duration = Duration::from_secs(5);

pub struct Communicator {
    nccl: &'static Nccl,
    context: &'static Context,
    /// Is held for every call, so that no thread is inside NCCL when it is ended. None after that.
    raw: Mutex<Option<usize>>,
}

impl Communicator {
    /// Begins to meet the other ranks. It can be used once it [is ready](Self::is_ready).
    pub fn start(context: &'static Context, id: &[u8], rank: usize, size: usize) -> Result<Self> {
        let internal =
            bytemuck::try_pod_read_unaligned(id).map_err(|_| Error::Internal("NCCL's id is garbled".into()))?;
        let mut config = ncclConfig_t {
            size: size_of::<ncclConfig_t>(),
            magic: CONFIG_MAGIC,
            version: CONFIG_VERSION,
            blocking: 0,
            cgaClusterSize: UNSET,
            minCTAs: UNSET,
            maxCTAs: UNSET,
            netName: ptr::null(),
            splitShare: UNSET,
            trafficClass: UNSET,
        };
        let (nccl, mut raw, id) = (nccl()?, ptr::null_mut(), ncclUniqueId { internal });
        // SAFETY: the pointers are to locals, which NCCL is done with when it returns.
        let start =
            || unsafe { (nccl.ncclCommInitRankConfig)(&mut raw, size as c_int, id, rank as c_int, &mut config) };
        nccl.check(context.enter(start)?)?;
        Ok(Self { nccl, context, raw: Mutex::new(Some(raw as usize)) })
    }

    fn with<T>(&self, work: impl FnOnce(ncclComm_t) -> Result<T>) -> Result<T> {
        self.context.enter(|| {
            let raw = self.raw.lock();
            work(raw.ok_or(Error::Closed)? as ncclComm_t)
        })?
    }

    /// Whether the last call has taken effect. Fails if NCCL has noticed an error, in that call or since.
    pub fn is_ready(&self) -> Result<bool> {
        self.with(|raw| {
            let mut status = SUCCESS;
            // SAFETY: the communicator lives while the lock is held, and the pointer is to a local.
            self.nccl.check(unsafe { (self.nccl.ncclCommGetAsyncError)(raw, &mut status) })?;
            self.nccl.check(status).map(|()| status != IN_PROGRESS)
        })
    }

    /// Queues `calls` as one group. They are on `stream` once the communicator is ready again.
    pub fn group(&self, stream: &Stream, calls: impl FnOnce(&Calls<'_>) -> Result<()>) -> Result<()> {
        self.with(|raw| {
            // SAFETY: it only counts the depth of groups on this thread.
            self.nccl.check(unsafe { (self.nccl.ncclGroupStart)() })?;
            let made = calls(&Calls { nccl: self.nccl, raw, stream });
            // SAFETY: it ends the group that was started, whose communicator still lives.
            let ended = self.nccl.check(unsafe { (self.nccl.ncclGroupEnd)() });
            made.and(ended)
        })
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
        let context = self.context;
        let Ok(Some(raw)) = context.enter(|| self.raw.lock().take()) else { return };
        // SAFETY: it was taken under the lock, so no call is in progress and none will follow.
        let end = move || drop(context.enter(|| unsafe { call(raw as ncclComm_t) }));
        let (report, ended) = mpsc::channel();
        match thread::Builder::new().name("bucketline-end".into()).spawn(move || (end(), report.send(()))) {
            Ok(_) => ended.recv_timeout(TIME_TO_END).unwrap_or_default(),
            Err(_) => end(),
        }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.abort();
    }
}
