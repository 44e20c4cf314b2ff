//! The memory of a PyTorch tensor.
#![allow(unsafe_code)]

use std::borrow::Cow;
use std::ptr::NonNull;
use std::slice;

use bucketline::adapter::DType;
use bucketline::adapter::collectives::{Lease, Payload};
use pyo3::exceptions::{PyRuntimeError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::dlpack;

/// The [`DType`] of a `torch.dtype`.
pub fn dtype_of(dtype: &Bound<'_, PyAny>) -> PyResult<DType> {
    static KNOWN: PyOnceLock<Vec<(Py<PyAny>, DType)>> = PyOnceLock::new();
    let known = KNOWN.get_or_try_init(dtype.py(), || {
        let torch = dtype.py().import("torch")?;
        DType::ALL.iter().map(|&ours| Ok((torch.getattr(ours.name())?.unbind(), ours))).collect::<PyResult<_>>()
    })?;
    let found = known.iter().find(|(theirs, _)| dtype.is(theirs));
    found.map(|&(_, ours)| ours).ok_or_else(|| PyTypeError::new_err(format!("bucketline cannot compute with {dtype}")))
}

/// The bytes of a tensor on any device.
pub struct Extent {
    pub address: usize,
    pub len: usize,
    pub dtype: DType,
}

impl Extent {
    /// Nothing if the values of `tensor` are not simply its bytes in order.
    pub fn of(tensor: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        let (py, holds) = (tensor.py(), |question| tensor.call_method0(question)?.is_truthy());
        let dtype = dtype_of(&tensor.getattr(intern!(py, "dtype"))?)?;
        let is_conjugated = dtype.real() != dtype && holds(intern!(py, "is_conj"))?;
        if is_conjugated || !holds(intern!(py, "is_contiguous"))? || holds(intern!(py, "is_neg"))? {
            return Ok(None);
        }
        let len = tensor.getattr(intern!(py, "nbytes"))?.extract()?;
        let address = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
        // The address of a subclass that wraps another tensor is only its offset.
        let offset: usize = tensor.call_method0(intern!(py, "storage_offset"))?.extract()?;
        if address == offset * dtype.size() && len > 0 {
            return Err(PyRuntimeError::new_err(format!(
                "this {} has no memory of its own",
                tensor.get_type().name()?
            )));
        }
        Ok(Some(Self { address, len, dtype }))
    }
}

/// A tensor with the values of one that has no [`Extent`].
pub fn plain_copy<'py>(tensor: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    tensor.call_method0("resolve_conj")?.call_method0("resolve_neg")?.call_method0("contiguous")
}

/// A contiguous CPU tensor, kept alive.
///
/// As with any of PyTorch's operations, it is the user's part not to change or resize a tensor while a collective uses
/// it; the slices here rest on that.
pub struct Tensor {
    _owner: Py<PyAny>,
    start: NonNull<u8>,
    len: usize,
    pub dtype: DType,
}

// SAFETY: the memory belongs to no thread, and `Py` may be dropped on any.
unsafe impl Send for Tensor {}

impl Tensor {
    /// The quick part of [`Self::if_plain`], which knows only real values in an ordinary `torch.Tensor`.
    pub fn if_usual(tensor: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        let Some((bytes, dtype)) = dlpack::bytes_on_cpu(tensor) else { return Ok(None) };
        let plain = || Self { _owner: tensor.clone().unbind(), start: bytes.cast(), len: bytes.len(), dtype };
        Ok((!tensor.call_method0(intern!(tensor.py(), "is_neg"))?.is_truthy()?).then(plain))
    }

    /// Nothing if the values of `tensor` are not simply its bytes in order.
    pub fn if_plain(tensor: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        let py = tensor.py();
        if let Some(usual) = Self::if_usual(tensor)? {
            return Ok(Some(usual));
        }
        if !tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
            let device = tensor.getattr("device")?;
            return Err(PyRuntimeError::new_err(format!("expected a tensor on the CPU, but this one is on {device}")));
        }
        let Some(Extent { address, len, dtype }) = Extent::of(tensor)? else { return Ok(None) };
        let start = NonNull::new(address as *mut u8).filter(|_| len > 0).unwrap_or(NonNull::<u128>::dangling().cast());
        Ok(Some(Self { _owner: tensor.clone().unbind(), start, len, dtype }))
    }

    /// `tensor`, or a plain copy of it, for reading.
    pub fn readable(tensor: &Bound<'_, PyAny>) -> PyResult<Self> {
        Self::if_plain(tensor)?.map_or_else(|| plain_copy(tensor)?.extract(), Ok)
    }

    pub fn as_slice(&self) -> &[u8] {
        // SAFETY: a contiguous tensor has `nbytes` bytes from its pointer, and `_owner` keeps them.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }

    pub fn as_mut_slice(&mut self) -> &mut [u8] {
        // SAFETY: as above. Inputs that overlap an output are copied first, by `apart_from`.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }

    /// Overwrites the tensor with `lease`, unless they are the same memory. Returns false if the lengths differ.
    pub fn copy_from(&mut self, lease: &Lease) -> bool {
        let (source, fits) = (lease.as_raw().cast::<u8>(), lease.as_raw().len() == self.len);
        if fits && source != self.start.as_ptr() {
            // SAFETY: both are valid for `len` bytes, no collective is using the lease, and `copy` allows overlap.
            unsafe { std::ptr::copy(source, self.start.as_ptr(), self.len) };
        }
        fits
    }

    /// The bytes of a collective's input, copied if it is a view of one of the `outputs`, as PyTorch allows.
    pub fn apart_from(&self, outputs: &[Self]) -> Cow<'_, [u8]> {
        let bytes = self.as_slice();
        if outputs.iter().any(|output| output.overlaps(self)) { bytes.to_vec().into() } else { bytes.into() }
    }

    fn overlaps(&self, other: &Self) -> bool {
        let (mine, theirs) = (self.start.addr().get(), other.start.addr().get());
        mine < theirs + other.len && theirs < mine + self.len
    }
}

impl FromPyObject<'_, '_> for Tensor {
    type Error = PyErr;

    fn extract(tensor: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        Self::if_plain(&tensor)?.ok_or_else(|| PyRuntimeError::new_err("expected a contiguous tensor"))
    }
}

impl Payload for Tensor {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn bytes(&mut self) -> &mut [u8] {
        self.as_mut_slice()
    }
}
