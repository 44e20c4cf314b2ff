//! PyTorch's sparse COO tensors, in and out.

use bucketline::adapter::collectives::SparseTensor;
use bucketline::adapter::{Coo, DType};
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
        let (shape, sparse_dims, count) = dimensions(tensor)?;
        let values = Tensor::readable(&tensor.call_method0(intern!(py, "_values"))?)?;
        Ok(Self { shape, sparse_dims, count, indices, values })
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
    let [of_indices, of_values] = part_shapes(shape, sparse_dims, count);
    assemble(part(indices, DType::I64, &of_indices)?, part(values, dtype, &of_values)?, shape)
}

/// Its shape, how many leading dimensions are sparse, and its number of entries.
pub fn dimensions(tensor: &Bound<'_, PyAny>) -> PyResult<(Vec<usize>, usize, usize)> {
    let (py, ask) = (tensor.py(), |question| tensor.call_method0(question)?.extract());
    Ok((tensor.getattr(intern!(py, "shape"))?.extract()?, ask(intern!(py, "sparse_dim"))?, ask(intern!(py, "_nnz"))?))
}

/// Those of the indices and of the values.
pub fn part_shapes(shape: &[usize], sparse_dims: usize, count: usize) -> [Vec<usize>; 2] {
    [vec![sparse_dims, count], [&[count], &shape[sparse_dims..]].concat()]
}

/// A coalesced tensor of these parts.
pub fn assemble<'py>(
    indices: Bound<'py, PyAny>,
    values: Bound<'py, PyAny>,
    shape: &[usize],
) -> PyResult<Bound<'py, PyAny>> {
    static ASSEMBLE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    ASSEMBLE.import(values.py(), "bucketline._backend.tensors", "coalesced_tensor")?.call1((indices, values, shape))
}
