//! DLPack, the C interface by which tensors pass between libraries.

mod export;
mod inspect;

use std::ffi::c_void;

use bucketline::adapter::DType;
pub use export::{Memory, tensor};
pub use inspect::bytes_on_cpu;

const DEVICE_CPU: i32 = 1;

/// `DLTensor`, with its nested structs written out.
#[repr(C)]
struct Description {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    type_code: u8,
    type_bits: u8,
    type_lanes: u16,
    shape: *mut i64,
    strides: *mut i64,
    byte_offset: u64,
}

/// The row-major strides of `shape`.
pub fn contiguous(shape: &[usize]) -> Vec<usize> {
    (0..shape.len()).map(|dimension| shape[dimension + 1..].iter().map(|&length| length.max(1)).product()).collect()
}

fn type_code(dtype: DType) -> u8 {
    match dtype {
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => 0,
        DType::U8 | DType::U16 | DType::U32 | DType::U64 => 1,
        DType::F16 | DType::F32 | DType::F64 => 2,
        DType::BF16 => 4,
        DType::Complex32 | DType::Complex64 | DType::Complex128 => 5,
        DType::Bool => 6,
    }
}
