//! Makes PyTorch tensors of Rust's memory, without a copy. The memory is let go when the last view of the tensor is.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};

use bucketline::adapter::collectives::Lease;
use bucketline::adapter::{Buffer, DType};
use pyo3::exceptions::PyRuntimeError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use super::{DEVICE_CPU, Description, type_code};

const CAPSULE_NAME: &CStr = c"dltensor";

/// DLPack's `DLManagedTensor`.
#[repr(C)]
struct Managed {
    description: Description,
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
    let description = Description {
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
    };
    let managed = Managed { description, manager_ctx: std::ptr::null_mut(), deleter: delete };
    let export = Box::into_raw(Box::new(Export { managed, _shape_and_strides: numbers, _memory: memory }));
    // SAFETY: the name is static, and the call returns a new reference or null.
    let capsule = unsafe {
        Bound::from_owned_ptr_or_err(py, ffi::PyCapsule_New(export.cast(), CAPSULE_NAME.as_ptr(), Some(drop_capsule)))
    }?;
    static FROM_DLPACK: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    FROM_DLPACK.import(py, "torch._C", "_from_dlpack")?.call1((capsule,))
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
