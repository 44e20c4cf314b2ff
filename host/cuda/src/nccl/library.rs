//! NCCL's functions. Statuses stay plain numbers, since each release adds some.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};
use std::sync::LazyLock;

use bucketline_collectives::{Error, Result};
use cudarc::driver::sys::CUstream;
use cudarc::nccl::sys::{ncclComm_t, ncclConfig_t, ncclDataType_t, ncclRedOp_t, ncclResult_t, ncclUniqueId};

use crate::library::{find, function_table};

pub const SUCCESS: c_int = ncclResult_t::ncclSuccess as c_int;
pub const IN_PROGRESS: c_int = ncclResult_t::ncclInProgress as c_int;

function_table!(Nccl {
    ncclGetVersion(*mut c_int) -> c_int;
    ncclGetUniqueId(*mut ncclUniqueId) -> c_int;
    ncclGetErrorString(c_int) -> *const c_char;
    ncclGetLastError(ncclComm_t) -> *const c_char;
    ncclCommInitRankConfig(*mut ncclComm_t, c_int, ncclUniqueId, c_int, *mut ncclConfig_t) -> c_int;
    ncclCommGetAsyncError(ncclComm_t, *mut c_int) -> c_int;
    ncclCommDestroy(ncclComm_t) -> c_int;
    ncclCommAbort(ncclComm_t) -> c_int;
    ncclGroupStart() -> c_int;
    ncclGroupEnd() -> c_int;
    ncclAllReduce(u64, u64, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, CUstream) -> c_int;
    ncclReduce(u64, u64, usize, ncclDataType_t, ncclRedOp_t, c_int, ncclComm_t, CUstream) -> c_int;
    ncclReduceScatter(u64, u64, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, CUstream) -> c_int;
    ncclBroadcast(u64, u64, usize, ncclDataType_t, c_int, ncclComm_t, CUstream) -> c_int;
    ncclAllGather(u64, u64, usize, ncclDataType_t, ncclComm_t, CUstream) -> c_int;
    ncclSend(u64, usize, ncclDataType_t, c_int, ncclComm_t, CUstream) -> c_int;
    ncclRecv(u64, usize, ncclDataType_t, c_int, ncclComm_t, CUstream) -> c_int;
});

pub fn nccl() -> Result<&'static Nccl> {
    static NCCL: LazyLock<Result<Nccl>> =
        LazyLock::new(|| Nccl::load(find("NCCL", "BUCKETLINE_NCCL_LIBRARY", &["libnccl.so.2"])?));
    NCCL.as_ref().map_err(Clone::clone)
}

impl Nccl {
    /// Fails unless `status` is success or "in progress".
    pub fn check(&self, status: c_int) -> Result<()> {
        if status == SUCCESS || status == IN_PROGRESS {
            return Ok(());
        }
        // SAFETY: both give a static C string, and the second ignores its argument.
        let [kind, detail] = unsafe {
            [(self.ncclGetErrorString)(status), (self.ncclGetLastError)(std::ptr::null_mut())]
                .map(|text| if text.is_null() { "".into() } else { CStr::from_ptr(text).to_string_lossy() })
        };
        Err(Error::System(format!("NCCL failed: {kind}. {}", detail.trim()).trim_end().to_owned()))
    }
}

/// Such as "2.28.9".
pub fn version() -> Result<String> {
    let (nccl, mut code) = (nccl()?, 0);
    // SAFETY: the pointer is to a local.
    nccl.check(unsafe { (nccl.ncclGetVersion)(&mut code) })?;
    Ok(format!("{}.{}.{}", code / 10000, code / 100 % 100, code % 100))
}

/// What one rank makes, and all ranks start a communicator with.
pub fn unique_id() -> Result<Vec<u8>> {
    let (nccl, mut id) = (nccl()?, ncclUniqueId { internal: [0; _] });
    // SAFETY: the pointer is to a local.
    nccl.check(unsafe { (nccl.ncclGetUniqueId)(&mut id) })?;
    Ok(bytemuck::bytes_of(&id.internal).to_vec())
}
