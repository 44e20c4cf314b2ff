//! Reads the `.grad` of a model's parameters.

use bucketline::adapter::DType;
use bucketline::adapter::cuda::{DeviceCoo, DeviceSlice};
use bucketline::adapter::{self, Gradient, Layout, Parameter};
use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;

use crate::device::Device;
use crate::sparse::SparseParts;
use crate::tensor::{Tensor, dtype_of};

/// The fields of the package's `Declared`.
#[derive(FromPyObject)]
pub struct Slot {
    pub name: String,
    pub tensor: Py<PyAny>,
    /// None for the CPU.
    pub device: Option<Device>,
    #[pyo3(from_py_with = dtype_of)]
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// Those of its gradient, whose elements a bucket holds in the order of memory.
    pub strides: Vec<usize>,
    /// The permutation that makes such a gradient contiguous, unless it is already.
    order: Option<Py<PyAny>>,
    sparse: bool,
    trainable: bool,
    pub delayed: bool,
    is_compared: bool,
}

/// A gradient, kept alive.
pub enum Held {
    Dense(Tensor),
    Sparse(SparseParts),
    DeviceDense(DeviceSlice),
    DeviceSparse(DeviceCoo),
}

impl Held {
    pub fn view(&self) -> Gradient<'_> {
        match self {
            Self::Dense(tensor) => Gradient::Dense(tensor.as_slice()),
            Self::Sparse(parts) => Gradient::Sparse(parts.coo()),
            Self::DeviceDense(slice) => Gradient::DeviceDense(slice),
            Self::DeviceSparse(table) => Gradient::DeviceSparse(table),
        }
    }
}

pub fn is_sparse(tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
    tensor.getattr(intern!(tensor.py(), "is_sparse"))?.is_truthy()
}

pub fn address_of(tensor: &Bound<'_, PyAny>) -> PyResult<usize> {
    tensor.call_method0(intern!(tensor.py(), "data_ptr"))?.extract()
}

/// Under `create_graph` a gradient has one, which a new tensor would lose.
pub fn has_history(grad: &Bound<'_, PyAny>) -> PyResult<bool> {
    grad.getattr(intern!(grad.py(), "requires_grad"))?.is_truthy()
}

impl Slot {
    /// `ordinals` are those of the model's devices.
    pub fn parameter(&self, ordinals: &[usize]) -> Parameter {
        let layout = if self.sparse { Layout::Sparse } else { Layout::Dense };
        let number =
            self.device.as_ref().and_then(|device| ordinals.iter().position(|&ordinal| ordinal == device.ordinal));
        let (device, Self { name, shape, dtype, trainable, .. }) =
            (number.map_or(adapter::Device::Cpu, adapter::Device::Cuda), self);
        Parameter { name: name.clone(), shape: shape.clone(), dtype: *dtype, device, layout, trainable: *trainable }
    }

    pub fn grad<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        self.tensor.bind(py).getattr(intern!(py, "grad")).map(|grad| (!grad.is_none()).then_some(grad))
    }

    pub fn in_memory_order<'py>(&self, grad: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        self.order.as_ref().map_or(Ok(grad.clone()), |order| grad.call_method1(intern!(grad.py(), "permute"), (order,)))
    }

    /// A fused optimizer needs a gradient with its parameter's strides, and those may have changed since wrapping.
    pub fn has_declared_strides(&self, py: Python<'_>) -> PyResult<bool> {
        self.in_memory_order(self.tensor.bind(py))?.call_method0(intern!(py, "is_contiguous"))?.is_truthy()
    }

    /// The parameter's own values, if the ranks compare them and they are where and as they were declared.
    pub fn weights(&self, py: Python<'_>) -> Option<(DType, Held)> {
        let tensor = self.in_memory_order(self.tensor.bind(py)).ok().filter(|_| self.is_compared)?;
        match &self.device {
            Some(device) => device.if_plain(&tensor).ok()?.map(|(slice, dtype)| (dtype, Held::DeviceDense(slice))),
            None => Tensor::if_plain(&tensor).ok()?.map(|tensor| (tensor.dtype, Held::Dense(tensor))),
        }
    }

    /// A device reads a gradient only when its bucket is launched. With `snapshot`, it is given a copy made now.
    pub fn read(&self, py: Python<'_>, densify: bool, snapshot: bool) -> PyResult<Option<Held>> {
        let Some(mut grad) = self.grad(py)? else { return Ok(None) };
        if snapshot && self.device.is_some() {
            grad = grad.call_method0("detach")?.call_method0("clone")?;
        }
        if is_sparse(&grad)? {
            if !densify {
                let on_device = self.device.as_ref().map(|device| device.coo(&grad).map(Held::DeviceSparse));
                return on_device.unwrap_or_else(|| SparseParts::of(&grad).map(Held::Sparse)).map(Some);
            }
            // PyTorch would write wherever a bad index points.
            let fault = |fault| PyRuntimeError::new_err(format!("the gradient of {}: {fault}", self.name));
            SparseParts::of(&grad.call_method0("cpu")?)?.coo().sort().map_err(fault)?;
            grad = grad.call_method0("to_dense")?;
        }
        let grad = self.in_memory_order(&grad)?;
        let (dtype, held) = match &self.device {
            Some(device) => device.readable(&grad).map(|(slice, dtype)| (dtype, Held::DeviceDense(slice)))?,
            None => Tensor::readable(&grad).map(|tensor| (tensor.dtype, Held::Dense(tensor)))?,
        };
        if dtype != self.dtype {
            let (name, before) = (&self.name, self.dtype);
            return Err(PyRuntimeError::new_err(format!(
                "the gradient of {name} is {dtype}, but was {before} when the model was wrapped; convert the model first"
            )));
        }
        Ok(Some(held))
    }
}
