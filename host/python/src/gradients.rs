//! Reads and writes the `.grad` of a model's parameters.

use bucketline::internal::collectives::Lease;
use bucketline::internal::kernels::DType;
use bucketline::internal::reducer::{
    self, Device, Gradient, Gradients, Hook, HookBucket, Layout, Parameter, Reduced, Visitor,
};
use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

use crate::dlpack::{self, Memory};
use crate::sparse::{self, SparseParts};
use crate::tensor::{Tensor, dtype_of};

/// Below this, copying a result costs less than making a new tensor of it.
const REBIND_BYTES: usize = 32 << 10;

/// The fields of the package's `Declared`.
#[derive(FromPyObject)]
pub struct Slot {
    pub name: String,
    tensor: Py<PyAny>,
    #[pyo3(from_py_with = dtype_of)]
    dtype: DType,
    shape: Vec<usize>,
    /// Those of its gradient, whose elements a bucket holds in the order of memory.
    strides: Vec<usize>,
    /// The permutation that makes such a gradient contiguous, unless it is already.
    order: Option<Py<PyAny>>,
    sparse: bool,
    trainable: bool,
    pub delayed: bool,
}

/// A gradient, kept alive.
pub enum Held {
    Dense(Tensor),
    Sparse(SparseParts),
}

impl Held {
    pub fn view(&self) -> Gradient<'_> {
        match self {
            Self::Dense(tensor) => Gradient::Dense(tensor.as_slice()),
            Self::Sparse(parts) => Gradient::Sparse(parts.coo()),
        }
    }
}

fn is_sparse(tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
    tensor.getattr(intern!(tensor.py(), "is_sparse"))?.is_truthy()
}

impl Slot {
    pub fn parameter(&self) -> Parameter {
        let layout = if self.sparse { Layout::Sparse } else { Layout::Dense };
        let Self { name, shape, dtype, trainable, .. } = self;
        Parameter {
            name: name.clone(),
            shape: shape.clone(),
            dtype: *dtype,
            device: Device::Cpu,
            layout,
            trainable: *trainable,
        }
    }

    fn grad<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        self.tensor.bind(py).getattr(intern!(py, "grad")).map(|grad| (!grad.is_none()).then_some(grad))
    }

    fn in_memory_order<'py>(&self, grad: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        self.order.as_ref().map_or(Ok(grad.clone()), |order| grad.call_method1(intern!(grad.py(), "permute"), (order,)))
    }

    /// Whether a result for this backward may become the gradient, and not be copied into one that the user may hold.
    pub fn is_fresh(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(self.shape.iter().product::<usize>() * self.dtype.size() >= REBIND_BYTES && self.grad(py)?.is_none())
    }

    pub fn read(&self, py: Python<'_>, densify: bool) -> PyResult<Option<Held>> {
        let Some(mut grad) = self.grad(py)? else { return Ok(None) };
        if is_sparse(&grad)? {
            let parts = SparseParts::of(&grad)?;
            if !densify {
                return Ok(Some(Held::Sparse(parts)));
            }
            // PyTorch would write wherever a bad index points.
            parts
                .coo()
                .coalesce()
                .map_err(|fault| PyRuntimeError::new_err(format!("the gradient of {}: {fault}", self.name)))?;
            grad = grad.call_method0("to_dense")?;
        }
        let tensor = Tensor::readable(&self.in_memory_order(&grad)?)?;
        if tensor.dtype != self.dtype {
            let (name, now, before) = (&self.name, tensor.dtype, self.dtype);
            return Err(PyRuntimeError::new_err(format!(
                "the gradient of {name} is {now}, but was {before} when the model was wrapped; convert the model first"
            )));
        }
        Ok(Some(Held::Dense(tensor)))
    }

    /// Makes `lease` the gradient, unless it is already.
    pub fn rebind(&self, py: Python<'_>, lease: Lease) -> PyResult<()> {
        if let Some(grad) = self.grad(py)?
            && !is_sparse(&grad)?
            && grad.call_method0(intern!(py, "data_ptr"))?.extract::<usize>()? == lease.as_raw().addr()
        {
            return Ok(());
        }
        let (parameter, mut grad) = (self.tensor.bind(py), self.view_of(py, lease)?);
        // A fused optimizer needs a gradient with its parameter's strides, and those may have changed since wrapping.
        if !self.in_memory_order(parameter)?.call_method0(intern!(py, "is_contiguous"))?.is_truthy()? {
            let dtype = [("dtype", grad.getattr("dtype")?)].into_py_dict(py)?;
            grad = py
                .import("torch")?
                .call_method("empty_like", (parameter,), Some(&dtype))?
                .call_method1("copy_", (grad,))?;
        }
        parameter.setattr(intern!(py, "grad"), grad)
    }

    fn view_of<'py>(&self, py: Python<'py>, lease: Lease) -> PyResult<Bound<'py, PyAny>> {
        dlpack::tensor(py, Memory::Leased(lease), self.dtype, &self.shape, &self.strides)
    }

    /// Makes `result` the gradient: in the existing tensor, unless `may_rebind` or there is none of that layout.
    pub fn write(&self, py: Python<'_>, result: Reduced, may_rebind: bool) -> PyResult<()> {
        let grad = self.grad(py)?;
        let was_sparse = grad.as_ref().map(is_sparse).transpose()?;
        match (result, grad) {
            (Reduced::Sparse(result), grad) => {
                let result = sparse::to_torch(py, result, self.dtype, &self.shape)?;
                match grad.filter(|_| was_sparse == Some(true)) {
                    Some(grad) => grad.setattr(intern!(py, "data"), result),
                    None => self.tensor.bind(py).setattr(intern!(py, "grad"), result),
                }
            }
            (Reduced::Dense(lease), Some(grad)) if was_sparse == Some(false) => {
                // Under `create_graph` a gradient has a history, which a new tensor would lose.
                if may_rebind && !grad.getattr(intern!(py, "requires_grad"))?.is_truthy()? {
                    return self.rebind(py, lease);
                }
                if !Tensor::if_plain(&self.in_memory_order(&grad)?)?.is_some_and(|mut plain| plain.copy_from(&lease)) {
                    grad.call_method0("detach")?.call_method1("copy_", (self.view_of(py, lease)?,))?;
                }
                Ok(())
            }
            (Reduced::Dense(lease), _) => self.rebind(py, lease),
        }
    }
}

fn from_python(error: PyErr) -> reducer::Error {
    reducer::Error::Trainer(Box::new(error))
}

/// The parameters' gradients, or none at all on a rank that has run out of input.
pub struct ModelGradients<'a>(pub Option<&'a [Slot]>);

impl Gradients for ModelGradients<'_> {
    fn read(&mut self, parameters: &[usize], densify: bool, visit: &mut Visitor<'_>) -> reducer::Result<()> {
        let Some(slots) = self.0.filter(|_| !parameters.is_empty()) else {
            return parameters.iter().try_for_each(|&index| visit(index, None));
        };
        // The GIL is taken once for all of them, since each taking can wait for another thread's time slice.
        Python::attach(|py| {
            parameters.iter().try_for_each(|&index| {
                visit(index, slots[index].read(py, densify).map_err(from_python)?.as_ref().map(Held::view))
            })
        })
    }
}

pub struct PythonHook(pub Py<PyAny>);

impl Hook for PythonHook {
    fn reduce(&mut self, HookBucket { index, is_last, layout, members }: HookBucket<'_>) -> reducer::Result<()> {
        let arguments = (index, is_last, layout == Layout::Sparse, members.to_vec());
        Python::attach(|py| self.0.call1(py, arguments).map(drop)).map_err(from_python)
    }
}
