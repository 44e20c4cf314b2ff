//! Sparse tensors on a device, before and after their reduction.

use bucketline_collectives::{Error, Result};
use bucketline_kernels::DType;

use crate::driver::{DeviceSlice, Event, Flag, Stream};
use crate::kernels::sort::KEY;
use crate::kernels::sparse::{KeyedRows, indices_from_keys};

/// A sparse tensor in PyTorch's coordinate format. Indices may repeat and come in any order.
#[derive(Clone)]
pub struct DeviceCoo {
    /// The type of the values.
    pub dtype: DType,
    /// The sparse dimensions, then the dense ones.
    pub shape: Vec<usize>,
    /// How many leading dimensions are sparse.
    pub sparse_dims: usize,
    /// The number of entries.
    pub count: usize,
    /// `sparse_dims` runs of `count` 64-bit indices, and `count` rows; none if there is no entry.
    pub parts: Option<(DeviceSlice, DeviceSlice)>,
}

impl DeviceCoo {
    /// The part of a rank that touched no row.
    pub fn empty(dtype: DType, shape: &[usize]) -> Self {
        Self { dtype, shape: shape.to_vec(), sparse_dims: shape.len().min(1), count: 0, parts: None }
    }
}

/// This rank's part in the reduction of one tensor.
pub struct DeviceTable<'a> {
    /// For errors.
    pub name: &'a str,
    /// Its entries.
    pub entries: &'a DeviceCoo,
    /// They are multiplied by this.
    pub weight: f64,
    /// Is set if their values are not finite.
    pub overflow: Option<Flag>,
}

/// A reduced sparse tensor: coalesced, with exactly the rows that some rank touched.
pub struct DeviceRows {
    pub(super) rows: KeyedRows,
    pub(super) done: Event,
    /// The lengths of the sparse dimensions.
    pub sparse_shape: Vec<usize>,
}

impl DeviceRows {
    /// The number of rows.
    pub fn count(&self) -> usize {
        self.rows.count()
    }

    /// Queues the writing of the tensor's parts, on their stream.
    pub fn deliver(self, indices: &DeviceSlice, values: &DeviceSlice) -> Result<()> {
        let Self { mut rows, done, sparse_shape } = self;
        if indices.bytes() != sparse_shape.len() * rows.count() * KEY || values.bytes() != rows.values.span().len() {
            return Err(Error::Internal("a sparse result does not fit its tensor".into()));
        }
        let stream = Stream::of_trainer(rows.keys.stream().context, values.stream())?;
        rows.move_to(&stream, &done)?;
        indices_from_keys(&stream, &sparse_shape, rows.keys.span(), indices.span())?;
        stream.copy(rows.values.span(), values.span())
    }
}
