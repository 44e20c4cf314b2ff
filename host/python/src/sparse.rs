//! PyTorch's sparse COO tensors, in and out.

use bucketline::internal::collectives::SparseTensor;
use bucketline::internal::kernels::{Coo, DType};
use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::dlpack::{self, Memory};
use crate::tensor::Tensor;

/// The parts of a sparse tensor, kept alive.
pub struct SparseParts {
    pub shape: Vec<usize>,
    sparse_dims: usize,
    count: usize,
    indices: Tensor,
    values: Tensor,
}

impl SparseParts {
    pub fn of(tensor: &Bound<'_, PyAny>) -> PyResult<Self> {
        let py = tensor.py();
        let indices = Tensor::readable(&tensor.call_method0(intern!(py, "_indices"))?)?;
        if bytemuck::try_cast_slice::<u8, i64>(indices.as_slice()).is_err() {
            return Err(PyRuntimeError::new_err("a sparse tensor's indices are not aligned"));
        }
        Ok(Self {
            shape: tensor.getattr(intern!(py, "shape"))?.extract()?,
            sparse_dims: tensor.call_method0(intern!(py, "sparse_dim"))?.extract()?,
            count: tensor.call_method0(intern!(py, "_nnz"))?.extract()?,
            values: Tensor::readable(&tensor.call_method0(intern!(py, "_values"))?)?,
            indices,
        })
    }

    pub fn coo(&self) -> Coo<'_> {
        let Self { shape, sparse_dims, count, indices, values } = self;
        let indices = bytemuck::cast_slice(indices.as_slice());
        Coo { dtype: values.dtype, shape, sparse_dims: *sparse_dims, count: *count, indices, values: values.as_slice() }
    }
}

/// A coalesced PyTorch tensor that takes over `result`'s memory.
pub fn to_torch<'py>(
    py: Python<'py>,
    result: SparseTensor,
    dtype: DType,
    shape: &[usize],
) -> PyResult<Bound<'py, PyAny>> {
    let SparseTensor { sparse_dims, count, indices, values, .. } = result;
    let part = |buffer, dtype, shape: &[usize]| {
        dlpack::tensor(py, Memory::Owned(buffer), dtype, shape, &dlpack::contiguous(shape))
    };
    let indices = part(indices, DType::I64, &[sparse_dims, count])?;
    let values = part(values, dtype, &[&[count], &shape[sparse_dims..]].concat())?;
    static ASSEMBLE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    ASSEMBLE.import(py, "bucketline._tensors", "coalesced_tensor")?.call1((indices, values, shape))
}
