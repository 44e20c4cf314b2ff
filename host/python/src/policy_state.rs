//! A policy's saved state as tensors, and the gradient that an earlier policy has left undelivered.

use std::collections::BTreeMap;

use bucketline::adapter::{Buffer, DType, Floats, SavedState};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::dlpack::{self, Memory};
use crate::gradients::Slot;
use crate::tensor::Tensor;

/// For each parameter's name, the fields of [`SavedState`].
pub type Saved<T> = BTreeMap<String, (u64, BTreeMap<String, T>, Option<T>)>;

pub fn to_tensors(py: Python<'_>, saved: BTreeMap<String, SavedState>) -> PyResult<Saved<Bound<'_, PyAny>>> {
    let tensor = |values: Floats| {
        let len = values.len();
        dlpack::tensor(py, Memory::Owned(values.into_buffer()), DType::F32, &[len], &[1])
    };
    let convert = |(name, SavedState { runs, values, undelivered })| {
        let values = values.into_iter().map(|(name, values)| Ok((name, tensor(values)?))).collect::<PyResult<_>>()?;
        Ok((name, (runs, values, undelivered.map(tensor).transpose()?)))
    };
    saved.into_iter().map(convert).collect()
}

pub fn from_tensors(saved: Saved<Tensor>) -> PyResult<BTreeMap<String, SavedState>> {
    let floats = |tensor: Tensor| match bytemuck::try_cast_slice(tensor.as_slice()) {
        Ok(values) if tensor.dtype == DType::F32 => Ok(Floats::copy_of(values)),
        _ => Err(PyValueError::new_err("a state must be an aligned tensor of float32")),
    };
    let convert = |(name, (runs, values, undelivered)): (String, (u64, BTreeMap<String, Tensor>, Option<Tensor>))| {
        let values = values.into_iter().map(|(name, tensor)| Ok((name, floats(tensor)?))).collect::<PyResult<_>>()?;
        Ok((name, SavedState { runs, values, undelivered: undelivered.map(floats).transpose()? }))
    };
    saved.into_iter().map(convert).collect()
}

/// `values` are in the order of the gradient's memory.
pub fn add_to_gradient(py: Python<'_>, slot: &Slot, values: Buffer) -> PyResult<()> {
    let Some(grad) = slot.grad(py)? else { return Ok(()) };
    let values = dlpack::tensor(py, Memory::Owned(values), slot.dtype, &slot.shape, &slot.strides)?;
    grad.call_method0("detach")?
        .call_method1("add_", (values.call_method1("to", (grad.getattr("device")?,))?,))
        .map(drop)
}
