//! Finds a tensor's memory in one call, where Python takes five. That counts with hundreds of small gradients.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::slice;

use bucketline::adapter::DType;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use super::{DEVICE_CPU, Description, type_code};

type Describe = unsafe extern "C" fn(*mut ffi::PyObject, *mut Description) -> c_int;

/// The start of `DLPackExchangeAPI`. Only its version is the same in all major versions.
#[repr(C)]
struct Exchange {
    major_and_minor: [u32; 2],
    _earlier_api: *const c_void,
    _other_functions: [*const c_void; 3],
    describe: Option<Describe>,
}

/// `torch.Tensor`, and the function that describes one.
fn find(py: Python<'_>) -> Option<(Py<PyAny>, Describe)> {
    let class = py.import("torch").and_then(|torch| torch.getattr("Tensor")).ok()?;
    let capsule = class.getattr("__dlpack_c_exchange_api__").ok()?;
    // SAFETY: it takes any object, and gives null unless that is a capsule of this name.
    let table = unsafe { ffi::PyCapsule_GetPointer(capsule.as_ptr(), c"dlpack_exchange_api".as_ptr()) };
    drop(PyErr::take(py));
    let table = NonNull::new(table)?.cast::<Exchange>().as_ptr();
    // SAFETY: such a capsule holds a table that lives as long as the process, with this layout in major version 1.
    let describe = unsafe { ((*table).major_and_minor[0] == 1).then(|| (*table).describe) }??;
    Some((class.unbind(), describe))
}

/// The bytes and the type of a contiguous, real `torch.Tensor` on the CPU. Of any other, Python must be asked.
pub fn bytes_on_cpu(tensor: &Bound<'_, PyAny>) -> Option<(NonNull<[u8]>, DType)> {
    static FOUND: PyOnceLock<Option<(Py<PyAny>, Describe)>> = PyOnceLock::new();
    let py = tensor.py();
    let (_, describe) = FOUND.get_or_init(py, || find(py)).as_ref().filter(|(class, _)| tensor.get_type().is(class))?;
    let mut description = MaybeUninit::uninit();
    // SAFETY: the object is of the class that the function came from, and the GIL is held.
    if unsafe { describe(tensor.as_ptr(), description.as_mut_ptr()) } != 0 {
        drop(PyErr::take(py));
        return None;
    }
    // SAFETY: the call has succeeded, and so has filled it.
    let found = unsafe { description.assume_init() };
    let is_it = |dtype: &&DType| (type_code(**dtype), dtype.size() * 8) == (found.type_code, found.type_bits.into());
    let dtype = *DType::ALL.iter().find(is_it).filter(|dtype| dtype.real() == **dtype)?;
    if (found.device_type, found.type_lanes, found.byte_offset) != (DEVICE_CPU, 1, 0) {
        return None;
    }
    let dimensions = usize::try_from(found.ndim).ok()?;
    // SAFETY: each is null or has a number for each dimension, which stay until Python code runs again.
    let numbers = |first| NonNull::new(first).map(|first| unsafe { slice::from_raw_parts(first.as_ptr(), dimensions) });
    let mut count = 1_i64;
    for (&length, &stride) in numbers(found.shape)?.iter().zip(numbers(found.strides)?).rev() {
        count = count.checked_mul(length).filter(|_| length == 1 || stride == count)?;
    }
    let len = usize::try_from(count).ok().filter(|&count| count > 0)?.checked_mul(dtype.size())?;
    Some((NonNull::slice_from_raw_parts(NonNull::new(found.data.cast())?, len), dtype))
}
