//! A policy's saved state as tensors, and the gradient that an earlier policy has left undelivered.

use std::collections::BTreeMap;

use bucketline::adapter::{Buffer, DType, Floats, SavedState};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::dlpack::{self, Memory};
use crate::gradients::Slot;
use crate::tensor::Tensor;

/// A [`SavedState`], as a dict.
#[derive(FromPyObject, IntoPyObject)]
#[pyo3(from_item_all)]
pub struct Saved<T> {
    runs: u64,
    values: BTreeMap<String, T>,
    residual: Option<String>,
    undelivered: Option<T>,
}

pub fn to_tensors(py: Python<'_>, saved: SavedState) -> PyResult<Saved<Bound<'_, PyAny>>> {
    let tensor = |values: Floats| {
        let len = values.len();
        dlpack::tensor(py, Memory::Owned(values.into_buffer()), DType::F32, &[len], &[1])
    };
    let SavedState { runs, values, residual, undelivered } = saved;
    let values = values.into_iter().map(|(name, values)| Ok((name, tensor(values)?))).collect::<PyResult<_>>()?;
    Ok(Saved { runs, values, residual, undelivered: undelivered.map(tensor).transpose()? })
}

pub fn from_tensors(Saved { runs, values, residual, undelivered }: Saved<Tensor>) -> PyResult<SavedState> {
    let floats = |tensor: Tensor| match bytemuck::try_cast_slice(tensor.as_slice()) {
        Ok(values) if tensor.dtype == DType::F32 => Ok(Floats::copy_of(values)),
        _ => Err(PyValueError::new_err("a state must be an aligned tensor of float32")),
    };
    let values = values.into_iter().map(|(name, tensor)| Ok((name, floats(tensor)?))).collect::<PyResult<_>>()?;
    Ok(SavedState { runs, values, residual, undelivered: undelivered.map(floats).transpose()? })
}

/// `values` are in the order of the gradient's memory.
pub fn add_to_gradient(py: Python<'_>, slot: &Slot, values: Buffer) -> PyResult<()> {
    let Some(grad) = slot.grad(py)? else { return Ok(()) };
    let values = dlpack::tensor(py, Memory::Owned(values), slot.dtype, &slot.shape, &slot.strides)?;
    grad.call_method0("detach")?
        .call_method1("add_", (values.call_method1("to", (grad.getattr("device")?,))?,))
        .map(drop)
}
