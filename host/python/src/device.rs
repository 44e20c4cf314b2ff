//! A CUDA device, and PyTorch's tensors on it.
#![allow(unsafe_code)]

use std::sync::Arc;

use bucketline::adapter::DType;
use bucketline::adapter::cuda::{self, DeviceCoo, DeviceRows, DeviceSlice, StreamId};
use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;

use crate::errors::IntoException;
use crate::sparse;
use crate::tensor::{Extent, plain_copy};

/// The fields of the package's `Device`.
#[derive(FromPyObject)]
pub struct Device {
    torch_device: Py<PyAny>,
    pub ordinal: usize,
    current_stream: Py<PyAny>,
}

impl Device {
    /// This thread's current stream.
    pub fn stream(&self, py: Python<'_>) -> PyResult<StreamId> {
        let handle = self.current_stream.call0(py)?.extract(py)?;
        // SAFETY: PyTorch gave it for this device, and destroys no stream.
        Ok(unsafe { StreamId::from_raw(handle) })
    }

    /// Nothing if the values of `tensor` are not simply its bytes in order.
    pub fn if_plain(&self, tensor: &Bound<'_, PyAny>) -> PyResult<Option<(DeviceSlice, DType)>> {
        let (py, found) = (tensor.py(), tensor.getattr(intern!(tensor.py(), "device"))?);
        if !found.eq(&self.torch_device)? {
            return Err(PyRuntimeError::new_err(format!(
                "expected a tensor on {}, but this one is on {found}",
                self.torch_device
            )));
        }
        let Some(Extent { address, len, dtype }) = Extent::of(tensor)? else { return Ok(None) };
        // SAFETY: a contiguous tensor has `len` bytes from its pointer and keeps them. By PyTorch's rule, a tensor
        // that is passed to an operation is ready on the current stream.
        Ok(Some((
            unsafe { DeviceSlice::new(address as u64, len, self.stream(py)?, Arc::new(tensor.clone().unbind())) },
            dtype,
        )))
    }

    pub fn plain(&self, tensor: &Bound<'_, PyAny>) -> PyResult<(DeviceSlice, DType)> {
        self.if_plain(tensor)?.ok_or_else(|| PyRuntimeError::new_err("expected a contiguous tensor"))
    }

    pub fn plain_list(&self, tensors: &[Bound<'_, PyAny>]) -> PyResult<Vec<DeviceSlice>> {
        tensors.iter().map(|tensor| Ok(self.plain(tensor)?.0)).collect()
    }

    /// `tensor`, or a plain copy of it, for reading.
    pub fn readable(&self, tensor: &Bound<'_, PyAny>) -> PyResult<(DeviceSlice, DType)> {
        self.if_plain(tensor)?.map_or_else(|| self.plain(&plain_copy(tensor)?), Ok)
    }

    pub fn coo(&self, tensor: &Bound<'_, PyAny>) -> PyResult<DeviceCoo> {
        let py = tensor.py();
        let (indices, _) = self.readable(&tensor.call_method0(intern!(py, "_indices"))?)?;
        let (values, dtype) = self.readable(&tensor.call_method0(intern!(py, "_values"))?)?;
        let (shape, sparse_dims, count) = sparse::dimensions(tensor)?;
        Ok(DeviceCoo { dtype, shape, sparse_dims, count, parts: Some((indices, values)) })
    }

    /// A tensor with any contents, from PyTorch's allocator.
    pub fn empty<'py>(
        &self,
        py: Python<'py>,
        dtype: DType,
        shape: &[usize],
        strides: &[usize],
    ) -> PyResult<Bound<'py, PyAny>> {
        let empty = py.import(intern!(py, "bucketline._backend.tensors"))?.getattr(intern!(py, "empty_on"))?;
        empty.call1((&self.torch_device, dtype.name(), shape, strides))
    }

    /// A coalesced PyTorch tensor, into which `result` is being written on the current stream.
    pub fn sparse_tensor<'py>(
        &self,
        py: Python<'py>,
        result: DeviceRows,
        dtype: DType,
        shape: &[usize],
    ) -> PyResult<Bound<'py, PyAny>> {
        let [indices, values] = sparse::part_shapes(shape, result.sparse_shape.len(), result.count());
        let part = |dtype, shape: &[usize]| self.empty(py, dtype, shape, &crate::dlpack::contiguous(shape));
        let (indices, values) = (part(DType::I64, &indices)?, part(dtype, &values)?);
        result.deliver(&self.plain(&indices)?.0, &self.plain(&values)?.0).map_err(|error| error.into_exception(py))?;
        sparse::assemble(indices, values, shape)
    }
}

/// Lets an allocation that fails try again once PyTorch has given up its cached memory.
pub fn share_memory_with_torch() {
    cuda::on_out_of_memory(|| {
        Python::try_attach(|py| drop(py.import("torch.cuda").and_then(|cuda| cuda.call_method0("empty_cache"))));
    });
}

/// For the driver, each device, NCCL and NVRTC: its name, whether it can be used, and what was found.
#[pyfunction]
pub fn diagnose_cuda(py: Python<'_>) -> Vec<(String, bool, String)> {
    let findings = py.detach(cuda::diagnose).into_iter();
    findings.map(|(name, found)| (name, found.is_ok(), found.unwrap_or_else(|error| error.to_string()))).collect()
}

/// Destroys the communicators that wrappers have left for reuse.
#[pyfunction]
pub fn close_spare_communicators(py: Python<'_>) {
    py.detach(cuda::close_spare_communicators);
}
