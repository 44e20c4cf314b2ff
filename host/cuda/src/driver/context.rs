//! Finding the driver, and entering a device's context.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int};
use std::ptr;
use std::sync::OnceLock;

use super::sys::{self, CUdevice_attribute as Attribute, CUresult};
use bucketline_collectives::{Error, Result};
use parking_lot::Mutex;

/// CUDA 12.0, which has every function that is called here.
const OLDEST_DRIVER: c_int = 12000;

static CONTEXTS: Mutex<BTreeMap<usize, &'static Context>> = Mutex::new(BTreeMap::new());
static MAKE_ROOM: OnceLock<fn()> = OnceLock::new();

/// Names a function that frees the trainer's cached device memory. It is called before an allocation gives up.
pub fn on_out_of_memory(make_room: fn()) {
    MAKE_ROOM.get_or_init(|| make_room);
}

pub(super) fn make_room() -> bool {
    MAKE_ROOM.get().map(|make_room| make_room()).is_some()
}

/// A device's primary context, which PyTorch uses too. It lasts as long as the process.
pub struct Context {
    raw: usize,
    pool: usize,
    process: u32,
    /// Such as 90, for compute capability 9.0.
    pub architecture: u32,
    /// The kernels that are loaded, by name.
    pub(crate) functions: Mutex<BTreeMap<String, Function>>,
}

/// A kernel in a module that is never unloaded.
#[derive(Clone, Copy)]
pub struct Function(pub(super) usize);

pub(super) fn check(status: CUresult, action: &str) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = ptr::null();
    // SAFETY: the driver is loaded, since it gave `status`; it leaves `text` null or points it at a static string.
    let cause = unsafe {
        sys::cuGetErrorString(status, &mut text);
        if text.is_null() { "an unknown error".into() } else { CStr::from_ptr(text).to_string_lossy() }
    };
    Err(Error::System(format!("CUDA could not {action}: {cause} (error {})", status as u32)))
}

/// The driver's version and its number of devices.
fn start_driver() -> Result<(c_int, usize)> {
    let (mut version, mut devices) = (0, 0);
    sys::load()?;
    // SAFETY: the pointers are to locals.
    unsafe {
        check(sys::cuInit(0), "start")?;
        check(sys::cuDriverGetVersion(&mut version), "tell its version")?;
        check(sys::cuDeviceGetCount(&mut devices), "count the devices")?;
    }
    if version < OLDEST_DRIVER {
        return Err(Error::System(format!("the driver supports CUDA {}, and 12.0 is needed", version_text(version))));
    }
    Ok((version, devices as usize))
}

fn version_text(version: c_int) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

/// The CUDA version that the driver supports, and each device's name and architecture. It makes no context.
pub fn describe_driver() -> Result<(String, Vec<(String, u32)>)> {
    let (version, devices) = start_driver()?;
    let described = (0..devices).map(|ordinal| describe(device(ordinal)?)).collect::<Result<_>>()?;
    Ok((version_text(version), described))
}

fn device(ordinal: usize) -> Result<sys::CUdevice> {
    let mut device = 0;
    // SAFETY: the driver has started, and the pointer is to a local.
    check(unsafe { sys::cuDeviceGet(&mut device, ordinal as c_int) }, &format!("find device {ordinal}"))?;
    Ok(device)
}

fn attribute(device: sys::CUdevice, which: Attribute) -> Result<u32> {
    let mut value = 0;
    // SAFETY: as above.
    check(unsafe { sys::cuDeviceGetAttribute(&mut value, which, device) }, "describe a device")?;
    Ok(value as u32)
}

fn describe(device: sys::CUdevice) -> Result<(String, u32)> {
    let mut name = [0_u8; 128];
    // SAFETY: the driver writes no more than the length that it is given.
    check(unsafe { sys::cuDeviceGetName(name.as_mut_ptr().cast::<c_char>(), 127, device) }, "name a device")?;
    let major = attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    Ok((CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(), major * 10 + minor))
}

/// Lets this thread ask about events while another captures a CUDA graph, which would otherwise spoil the graph.
pub fn allow_queries_during_capture() {
    // SAFETY: a context exists before any thread calls this, so the driver is loaded. It is only a setting.
    unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED) };
}

impl Context {
    /// The context of the device that the process knows by `ordinal`.
    pub fn of(ordinal: usize) -> Result<&'static Self> {
        let mut contexts = CONTEXTS.lock();
        if let Some(context) = contexts.get(&ordinal) {
            return Ok(context);
        }
        let context = Box::leak(Box::new(Self::open(ordinal)?));
        Ok(contexts.entry(ordinal).or_insert(context))
    }

    fn open(ordinal: usize) -> Result<Self> {
        start_driver()?;
        let device = device(ordinal)?;
        let (name, architecture) = describe(device)?;
        if attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? == 0 {
            return Err(Error::System(format!("{name} has no stream-ordered memory pools, which bucketline needs")));
        }
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        check(unsafe { sys::cuDevicePrimaryCtxRetain(&mut raw, device) }, "open the device")?;
        let (process, functions) = (std::process::id(), Mutex::default());
        let mut context = Self { raw: raw as usize, pool: 0, process, architecture, functions };
        context.pool = context.make_pool(ordinal)? as usize;
        Ok(context)
    }

    fn make_pool(&self, ordinal: usize) -> Result<sys::CUmemoryPool> {
        use sys::CUmemPool_attribute::{
            CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES,
        };
        let properties = sys::CUmemPoolProps {
            allocType: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            handleTypes: sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE,
            location: sys::CUmemLocation {
                type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
                id: ordinal as c_int,
            },
            win32SecurityAttributes: ptr::null_mut(),
            maxSize: 0,
            usage: 0,
            reserved: [0; _],
        };
        let (mut pool, mut keep_all, mut no) = (ptr::null_mut(), u64::MAX, 0 as c_int);
        // SAFETY: the pointers are to locals, of the types that these attributes have.
        unsafe {
            self.call("make a memory pool", || sys::cuMemPoolCreate(&mut pool, &properties))?;
            let set =
                |which, value| self.call("set up a memory pool", || sys::cuMemPoolSetAttribute(pool, which, value));
            set(CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, (&raw mut keep_all).cast())?;
            // To reuse memory sooner, the driver would make the trainer's stream wait for a collective.
            set(CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES, (&raw mut no).cast())?;
        }
        Ok(pool)
    }

    pub(super) fn pool(&self) -> sys::CUmemoryPool {
        self.pool as sys::CUmemoryPool
    }

    /// Gives the pool's unused memory back to the device.
    pub fn trim(&self) -> Result<()> {
        // SAFETY: the pool is never destroyed.
        self.call("free cached memory", || unsafe { sys::cuMemPoolTrimTo(self.pool(), 0) })
    }

    /// Whether this is a forked child, in which CUDA does not work.
    pub fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    /// Runs `work` in this context, and leaves the thread in the one that it had, which is PyTorch's current device.
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        if self.is_inherited() {
            return Err(Error::Invalid("a forked process cannot use its parent's CUDA device".into()));
        }
        // SAFETY: the context is retained for good.
        check(unsafe { sys::cuCtxPushCurrent_v2(self.raw as sys::CUcontext) }, "enter the device's context")?;
        let output = work();
        // SAFETY: it undoes the push.
        unsafe { sys::cuCtxPopCurrent_v2(&mut ptr::null_mut()) };
        Ok(output)
    }

    pub(super) fn call(&self, action: &str, call: impl FnOnce() -> CUresult) -> Result<()> {
        check(self.enter(call)?, action)
    }
}
