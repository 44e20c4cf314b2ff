//! Makes a step's results the parameters' gradients.

use std::sync::Arc;

use bucketline::adapter::collectives::Lease;
use bucketline::adapter::cuda::{DeviceSlice, Gpu, Portion};
use bucketline::adapter::{Owner, Reduced};
use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

use crate::device::Device;
use crate::dlpack::{self, Memory};
use crate::errors::IntoException;
use crate::gradients::{Slot, address_of, has_history, is_sparse};
use crate::sparse;
use crate::tensor::Tensor;
use crate::views::Views;

type Object<'py> = Bound<'py, PyAny>;

/// Makes each result its parameter's gradient.
pub fn hand_over(
    py: Python<'_>,
    slots: &[Slot],
    owners: &[Owner],
    views: &Views,
    gpus: &[Arc<Gpu>],
    results: Vec<(usize, Reduced)>,
) -> PyResult<()> {
    let mut portions: Vec<Vec<(Portion, DeviceSlice)>> = gpus.iter().map(|_| Vec::new()).collect();
    let mut stand_ins = Vec::new();
    for (index, result) in results {
        let (slot, owner) = (&slots[index], owners.get(index).copied().unwrap_or(Owner::Trainer));
        let device = || slot.device.as_ref().ok_or_else(|| PyRuntimeError::new_err("a result is on the wrong device"));
        match result {
            Reduced::Dense(lease) => slot.write(py, lease, owner)?,
            Reduced::Sparse(rows) => slot.set_sparse(sparse::to_torch(py, rows, slot.dtype, &slot.shape)?)?,
            Reduced::DeviceSparse(rows) => {
                slot.set_sparse(device()?.sparse_tensor(py, rows, slot.dtype, &slot.shape)?)?
            }
            Reduced::DeviceDense(portion) => {
                if owner == Owner::BucketAlways {
                    views.adopt(py, index, slot)?;
                }
                let (device, (target, stand_in)) = (device()?, slot.target(py, device()?)?);
                let number = gpus.iter().position(|gpu| gpu.ordinal == device.ordinal).unwrap_or_default();
                portions[number].push((portion, target));
                stand_ins.extend(stand_in.map(|tensor| (slot, tensor)));
            }
        }
    }
    let delivered = gpus.iter().zip(&portions).try_for_each(|(gpu, portions)| gpu.deliver(portions));
    delivered.map_err(|error| error.into_exception(py))?;
    stand_ins.into_iter().try_for_each(|(slot, tensor)| match slot.dense_grad(py)? {
        Some(grad) => copy_into(&grad, tensor),
        None => slot.set_dense(tensor),
    })
}

fn lies_in(grad: &Object<'_>, lease: &Lease) -> PyResult<bool> {
    Ok(address_of(grad)? == lease.as_raw().addr())
}

fn copy_into(grad: &Object<'_>, values: Object<'_>) -> PyResult<()> {
    grad.call_method0("detach")?.call_method1("copy_", (values,)).map(drop)
}

impl Slot {
    fn dense_grad<'py>(&self, py: Python<'py>) -> PyResult<Option<Object<'py>>> {
        let Some(grad) = self.grad(py)? else { return Ok(None) };
        Ok((!is_sparse(&grad)?).then_some(grad))
    }

    fn set_dense(&self, mut grad: Object<'_>) -> PyResult<()> {
        let (py, parameter) = (grad.py(), self.tensor.bind(grad.py()));
        if !self.has_declared_strides(py)? {
            let dtype = [("dtype", grad.getattr("dtype")?)].into_py_dict(py)?;
            grad = py
                .import("torch")?
                .call_method("empty_like", (parameter,), Some(&dtype))?
                .call_method1("copy_", (grad,))?;
        }
        parameter.setattr(intern!(py, "grad"), grad)
    }

    /// Keeps the gradient's identity if it is sparse already.
    fn set_sparse(&self, result: Object<'_>) -> PyResult<()> {
        let py = result.py();
        match self.grad(py)? {
            Some(grad) if is_sparse(&grad)? => grad.setattr(intern!(py, "data"), result),
            _ => self.tensor.bind(py).setattr(intern!(py, "grad"), result),
        }
    }

    pub fn view_of<'py>(&self, py: Python<'py>, lease: Lease) -> PyResult<Object<'py>> {
        dlpack::tensor(py, Memory::Leased(lease), self.dtype, &self.shape, &self.strides)
    }

    /// Makes `view`, which holds a copy of the gradient, the gradient itself.
    pub fn move_into(&self, view: &Object<'_>) -> PyResult<()> {
        match self.grad(view.py())? {
            Some(grad) if !has_history(&grad)? => self.set_dense(view.clone()),
            _ => Ok(()),
        }
    }

    /// Makes `lease` the gradient, unless it is already.
    pub fn rebind(&self, py: Python<'_>, lease: Lease) -> PyResult<()> {
        match self.dense_grad(py)? {
            Some(grad) if lies_in(&grad, &lease)? => Ok(()),
            _ => self.set_dense(self.view_of(py, lease)?),
        }
    }

    fn write(&self, py: Python<'_>, lease: Lease, owner: Owner) -> PyResult<()> {
        let Some(grad) = self.dense_grad(py)? else { return self.set_dense(self.view_of(py, lease)?) };
        if owner != Owner::Trainer && !has_history(&grad)? {
            return if lies_in(&grad, &lease)? { Ok(()) } else { self.set_dense(self.view_of(py, lease)?) };
        }
        if Tensor::if_plain(&self.in_memory_order(&grad)?)?.is_some_and(|mut plain| plain.copy_from(&lease)) {
            return Ok(());
        }
        copy_into(&grad, self.view_of(py, lease)?)
    }

    /// Where a result on `device` is to be written: the gradient itself, or else a new tensor that is also returned.
    fn target<'py>(&self, py: Python<'py>, device: &Device) -> PyResult<(DeviceSlice, Option<Object<'py>>)> {
        if let Some(grad) = self.dense_grad(py)?
            && let Some((slice, dtype)) = device.if_plain(&self.in_memory_order(&grad)?)?
            && dtype == self.dtype
        {
            return Ok((slice, None));
        }
        let tensor = device.empty(py, self.dtype, &self.shape, &self.strides)?;
        Ok((device.plain(&self.in_memory_order(&tensor)?)?.0, Some(tensor)))
    }
}
