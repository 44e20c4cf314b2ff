//! Loading and launching compiled kernels.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::ptr;

use super::sys;
use bucketline_collectives::{Error, Result};
use bytemuck::NoUninit;

use super::{Context, Function, Stream};

/// The threads in a block, as in kernels/common.cuh.
pub const THREADS: usize = 256;

impl Function {
    /// `image` is a cubin from NVRTC.
    pub fn load(context: &Context, image: &[u8], name: &str) -> Result<Self> {
        let (mut module, mut function) = (ptr::null_mut(), ptr::null_mut());
        let name = CString::new(name).map_err(|error| Error::Internal(error.to_string()))?;
        // SAFETY: the image is whole, and the other pointers are to locals.
        unsafe {
            context.call("load a kernel", || sys::cuModuleLoadData(&mut module, image.as_ptr().cast()))?;
            context.call("find a kernel", || sys::cuModuleGetFunction(&mut function, module, name.as_ptr()))?;
        }
        Ok(Self(function as usize))
    }

    /// # Safety
    ///
    /// `A` has the layout of the kernel's one argument, and the memory that it names is as the kernel expects.
    pub unsafe fn launch<A: NoUninit>(self, stream: &Stream, blocks: usize, arguments: &A) -> Result<()> {
        let too_many = |_| Error::Invalid("a tensor is too large for one kernel".into());
        let (blocks, threads) = (i32::try_from(blocks).map_err(too_many)? as u32, THREADS as u32);
        let (function, mut list) = (self.0 as sys::CUfunction, [ptr::from_ref(arguments).cast_mut().cast()]);
        // SAFETY: the caller vouches for the arguments, which the driver copies before it returns.
        stream.context.call("launch a kernel", || unsafe {
            sys::cuLaunchKernel(
                function,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                stream.raw(),
                list.as_mut_ptr(),
                ptr::null_mut(),
            )
        })
    }
}
