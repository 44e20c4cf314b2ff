//! The kernels in kernels/, behind typed calls. Each is compiled when it is first launched.
#![allow(unsafe_code)]

pub mod abort;
pub mod chain;
pub mod dense;
pub mod matrix;
mod nvrtc;
pub mod sketch;
pub mod sort;
pub mod sparse;

use bucketline_cache::Entry;
use bucketline_collectives::{Error, Result};
use bucketline_kernels::DType;
use bytemuck::NoUninit;

pub use self::nvrtc::version as nvrtc_version;
use crate::driver::{Context, Flag, Function, Stream, THREADS};

const SOURCE: &str = concat!(
    include_str!("../../kernels/common.cuh"),
    include_str!("../../kernels/scan.cuh"),
    include_str!("../../kernels/values.cuh"),
    include_str!("../../kernels/abort.cu"),
    include_str!("../../kernels/chain.cu"),
    include_str!("../../kernels/dense.cu"),
    include_str!("../../kernels/largest.cu"),
    include_str!("../../kernels/matrix.cu"),
    include_str!("../../kernels/sketch.cu"),
    include_str!("../../kernels/sort.cu"),
    include_str!("../../kernels/sparse.cu"),
);

/// The cubin of the kernel of that `name`, for an `architecture` such as 90. It needs no device.
pub fn compile(name: &str, architecture: u32) -> Result<Vec<u8>> {
    let source = format!("{SOURCE}ENTRY({name})\n");
    // A card may be newer than PyTorch's NVRTC, and still run the code for the first of its generation, as PyTorch's.
    nvrtc::compile(&source, architecture)
        .or_else(|error| nvrtc::compile(&source, architecture / 10 * 10).map_err(|_| error))
}

/// A kernel takes a while to compile, so it is kept for other ranks and later jobs.
fn cubin(name: &str, architecture: u32) -> Result<Vec<u8>> {
    let (folder, settings) = (bucketline_cache::folder(), (name, architecture, nvrtc::version()?, nvrtc::OPTIONS));
    let entry = folder.as_ref().and_then(|folder| Entry::new(folder, SOURCE.as_bytes(), settings));
    if let Some(kept) = entry.as_ref().and_then(Entry::read) {
        return Ok(kept);
    }
    compile(name, architecture).inspect(|code| entry.iter().for_each(|entry| entry.write(code)))
}

/// # Safety
///
/// As for [`Function::launch`].
unsafe fn launch<A: NoUninit>(stream: &Stream, name: &str, blocks: usize, arguments: &A) -> Result<()> {
    if blocks == 0 {
        return Ok(());
    }
    // SAFETY: the caller vouches for it.
    unsafe { load(stream.context, name)?.launch(stream, blocks, arguments) }
}

/// The first time, the driver may wait for all kernels that are running on the device.
fn load(context: &Context, name: &str) -> Result<Function> {
    if let Some(&known) = context.functions.lock().get(name) {
        return Ok(known);
    }
    let function = Function::load(context, &cubin(name, context.architecture)?, name)?;
    Ok(*context.functions.lock().entry(name.to_owned()).or_insert(function))
}

fn blocks_for(threads: usize) -> usize {
    threads.div_ceil(THREADS)
}

fn address_of(flag: Option<&Flag>) -> u64 {
    flag.map_or(0, Flag::address)
}

/// What the kernels call `dtype`.
fn type_name(dtype: DType) -> Result<&'static str> {
    match dtype {
        DType::F16 => Ok("f16"),
        DType::BF16 => Ok("bf16"),
        DType::F32 => Ok("f32"),
        DType::F64 => Ok("f64"),
        DType::U8 => Ok("u8"),
        other => Err(Error::Invalid(format!("bucketline's CUDA kernels do not compute with {other}"))),
    }
}
