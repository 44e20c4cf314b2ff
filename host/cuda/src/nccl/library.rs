//! NCCL's functions. Statuses stay plain numbers, since each release adds some.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};
use std::sync::LazyLock;

use bucketline_collectives::{Error, Result};
use cudarc::driver::sys::CUstream;
use cudarc::nccl::sys::{ncclComm_t, ncclConfig_t, ncclDataType_t, ncclRedOp_t, ncclResult_t, ncclUniqueId};

use crate::library::{find, function_table};

pub const SUCCESS: c_int = ncclResult_t::ncclSuccess as c_int;
const IN_PROGRESS: c_int = ncclResult_t::ncclInProgress as c_int;
/// The release whose `ncclConfig_t` is declared. Other releases take the fields that they share with it.
const CONFIG_VERSION: u32 = 22600;
const CONFIG_MAGIC: u32 = 0xcafe_beef;
const UNSET: c_int = c_int::MIN;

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
    /// Makes `raw` a blocking communicator on the current device, and returns NCCL's status.
    pub fn init_blocking(&self, raw: &mut ncclComm_t, id: ncclUniqueId, rank: usize, size: usize) -> c_int {
        let mut config = ncclConfig_t {
            size: size_of::<ncclConfig_t>(),
            magic: CONFIG_MAGIC,
            version: CONFIG_VERSION,
            blocking: 1,
            cgaClusterSize: UNSET,
            minCTAs: UNSET,
            maxCTAs: UNSET,
            netName: std::ptr::null(),
            splitShare: UNSET,
            trafficClass: UNSET,
        };
        // SAFETY: NCCL is done with both pointers when it returns.
        unsafe { (self.ncclCommInitRankConfig)(raw, size as c_int, id, rank as c_int, &mut config) }
    }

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
