//! Compiles CUDA source to machine code.
//!
//! That is done at run time and down to a cubin, since a driver refuses PTX from an NVRTC newer than itself.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr;
use std::sync::LazyLock;

use bucketline_collectives::{Error, Result};
use cudarc::nvrtc::sys::nvrtcProgram;

use crate::library::{find, function_table};

/// Without fused multiply-adds the results are those of the CPU kernels. Warning 177 is about unused functions.
pub const OPTIONS: [&CStr; 3] = [c"--std=c++17", c"--fmad=false", c"--diag-suppress=177"];

function_table!(Nvrtc {
    nvrtcVersion(*mut c_int, *mut c_int) -> c_int;
    nvrtcCreateProgram(*mut nvrtcProgram, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char) -> c_int;
    nvrtcCompileProgram(nvrtcProgram, c_int, *const *const c_char) -> c_int;
    nvrtcGetProgramLogSize(nvrtcProgram, *mut usize) -> c_int;
    nvrtcGetProgramLog(nvrtcProgram, *mut c_char) -> c_int;
    nvrtcGetCUBINSize(nvrtcProgram, *mut usize) -> c_int;
    nvrtcGetCUBIN(nvrtcProgram, *mut c_char) -> c_int;
    nvrtcDestroyProgram(*mut nvrtcProgram) -> c_int;
});

fn nvrtc() -> Result<&'static Nvrtc> {
    static NVRTC: LazyLock<Result<Nvrtc>> = LazyLock::new(|| {
        Nvrtc::load(find("NVRTC", "BUCKETLINE_NVRTC_LIBRARY", &["libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"])?)
    });
    NVRTC.as_ref().map_err(Clone::clone)
}

/// Such as "13.2".
pub fn version() -> Result<String> {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the pointers are to locals.
    unsafe { (nvrtc()?.nvrtcVersion)(&mut major, &mut minor) };
    Ok(format!("{major}.{minor}"))
}

/// The cubin of `source`, for an `architecture` such as 90.
pub fn compile(source: &str, architecture: u32) -> Result<Vec<u8>> {
    let (nvrtc, text) = (nvrtc()?, |text: &str| CString::new(text).map_err(|error| Error::Internal(error.to_string())));
    let (source, target) = (text(source)?, text(&format!("--gpu-architecture=sm_{architecture}"))?);
    let options: Vec<_> = OPTIONS.into_iter().chain([&*target]).map(CStr::as_ptr).collect();
    let mut program = ptr::null_mut();
    // SAFETY: the strings outlive the calls, each buffer has the length that NVRTC asked for, and the program is
    // used only between its making and its end.
    unsafe {
        if (nvrtc.nvrtcCreateProgram)(
            &mut program,
            source.as_ptr(),
            c"bucketline.cu".as_ptr(),
            0,
            ptr::null(),
            ptr::null(),
        ) != 0
        {
            return Err(Error::System("NVRTC could not start".into()));
        }
        let compiled = (nvrtc.nvrtcCompileProgram)(program, options.len() as c_int, options.as_ptr()) == 0;
        let (length_of, read) = match compiled {
            true => (nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN),
            false => (nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog),
        };
        let mut len = 0;
        length_of(program, &mut len);
        let mut output = vec![0_u8; len.max(1)];
        read(program, output.as_mut_ptr().cast());
        (nvrtc.nvrtcDestroyProgram)(&mut program);
        if compiled {
            return Ok(output);
        }
        let log = CStr::from_bytes_until_nul(&output).unwrap_or_default().to_string_lossy();
        Err(Error::System(format!("NVRTC could not compile a kernel for sm_{architecture}: {}", log.trim())))
    }
}
