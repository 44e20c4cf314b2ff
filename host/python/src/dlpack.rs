//! Makes PyTorch tensors of Rust's memory, without a copy. The memory is let go when the last view of the tensor is.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};

use bucketline::internal::collectives::Lease;
use bucketline::internal::kernels::{Buffer, DType};
use pyo3::exceptions::PyRuntimeError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

const CAPSULE_NAME: &CStr = c"dltensor";
const DEVICE_CPU: i32 = 1;

/// DLPack's `DLManagedTensor`, with its nested structs written out.
#[repr(C)]
struct Managed {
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
    manager_ctx: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Managed),
}

/// Starts with the struct that PyTorch sees, so a pointer to that is a pointer to this.
#[repr(C)]
struct Export {
    managed: Managed,
    _shape_and_strides: Vec<i64>,
    _memory: Memory,
}

pub enum Memory {
    Leased(Lease),
    Owned(Buffer),
}

/// The row-major strides of `shape`.
pub fn contiguous(shape: &[usize]) -> Vec<usize> {
    (0..shape.len()).map(|dimension| shape[dimension + 1..].iter().map(|&length| length.max(1)).product()).collect()
}

pub fn tensor<'py>(
    py: Python<'py>,
    mut memory: Memory,
    dtype: DType,
    shape: &[usize],
    strides: &[usize],
) -> PyResult<Bound<'py, PyAny>> {
    let bytes: *mut [u8] = match &mut memory {
        Memory::Leased(lease) => lease.as_raw(),
        Memory::Owned(buffer) => &mut **buffer,
    };
    let last: Option<usize> =
        shape.iter().zip(strides).map(|(length, stride)| Some(length.checked_sub(1)? * stride)).sum();
    if shape.len() != strides.len() || last.is_some_and(|last| (last + 1) * dtype.size() > bytes.len()) {
        return Err(PyRuntimeError::new_err(format!("a result does not fit its shape {shape:?}")));
    }
    let mut numbers: Vec<i64> = shape.iter().chain(strides).map(|&number| number as i64).collect();
    let managed = Managed {
        data: bytes.cast(),
        device_type: DEVICE_CPU,
        device_id: 0,
        ndim: shape.len() as i32,
        type_code: type_code(dtype),
        type_bits: (dtype.size() * 8) as u8,
        type_lanes: 1,
        shape: numbers.as_mut_ptr(),
        strides: numbers.as_mut_ptr().wrapping_add(shape.len()),
        byte_offset: 0,
        manager_ctx: std::ptr::null_mut(),
        deleter: delete,
    };
    let export = Box::into_raw(Box::new(Export { managed, _shape_and_strides: numbers, _memory: memory }));
    // SAFETY: the name is static, and the call returns a new reference or null.
    let capsule = unsafe {
        Bound::from_owned_ptr_or_err(py, ffi::PyCapsule_New(export.cast(), CAPSULE_NAME.as_ptr(), Some(drop_capsule)))
    }?;
    static FROM_DLPACK: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    FROM_DLPACK.import(py, "torch._C", "_from_dlpack")?.call1((capsule,))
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

unsafe extern "C" fn delete(managed: *mut Managed) {
    // SAFETY: it came from `Box::into_raw` above, and DLPack calls the deleter once.
    drop(unsafe { Box::from_raw(managed.cast::<Export>()) });
}

unsafe extern "C" fn drop_capsule(capsule: *mut ffi::PyObject) {
    // SAFETY: PyTorch renames a capsule when it takes the tensor over, so under this name it is still ours to free.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, CAPSULE_NAME.as_ptr()) == 1 {
            delete(ffi::PyCapsule_GetPointer(capsule, CAPSULE_NAME.as_ptr()).cast());
        }
    }
}
