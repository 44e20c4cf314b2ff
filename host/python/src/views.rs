//! The memory of buckets on a device whose gradients are views of them.

use std::collections::HashMap;
use std::sync::Arc;

use bucketline::adapter::InPlaceBucket;
use bucketline::adapter::cuda::DeviceSlice;
use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;

use crate::device::Device;
use crate::gradients::{Slot, address_of, has_history, is_sparse};

struct View {
    /// It is never handed out, since a user may point a gradient at other memory.
    tensor: Py<PyAny>,
    address: usize,
}

#[derive(Default)]
pub struct Views {
    buckets: Arc<[InPlaceBucket]>,
    /// For each bucket.
    memories: Vec<Py<PyAny>>,
    by_parameter: HashMap<usize, View>,
}

fn device_of<'a>(bucket: &InPlaceBucket, slots: &'a [Slot]) -> PyResult<&'a Device> {
    slots[bucket.members[0].0].device.as_ref().ok_or_else(|| PyRuntimeError::new_err("a bucket is on the wrong device"))
}

impl Views {
    /// The memory for each of `buckets`, which is allocated unless they are those of the last time.
    pub fn provide(
        &mut self,
        py: Python<'_>,
        buckets: &Arc<[InPlaceBucket]>,
        slots: &[Slot],
    ) -> PyResult<Vec<DeviceSlice>> {
        if !Arc::ptr_eq(&self.buckets, buckets) {
            // The old memory goes first, where no gradient keeps it.
            *self = Self::default();
            *self = Self::allocate(py, buckets, slots)?;
        }
        let slice = |(bucket, memory): (_, &Py<PyAny>)| Ok(device_of(bucket, slots)?.plain(memory.bind(py))?.0);
        buckets.iter().zip(&self.memories).map(slice).collect()
    }

    fn allocate(py: Python<'_>, buckets: &Arc<[InPlaceBucket]>, slots: &[Slot]) -> PyResult<Self> {
        let mut views = Self { buckets: Arc::clone(buckets), ..Self::default() };
        for bucket in buckets.iter() {
            let dtype = slots[bucket.members[0].0].dtype;
            let memory = device_of(bucket, slots)?.empty(py, dtype, &[bucket.bytes / dtype.size()], &[1])?;
            for &(parameter, offset) in &bucket.members {
                let Slot { shape, strides, .. } = &slots[parameter];
                let tensor = memory.call_method1("as_strided", (shape, strides, offset / dtype.size()))?;
                views.by_parameter.insert(parameter, View { address: address_of(&tensor)?, tensor: tensor.unbind() });
            }
            views.memories.push(memory.unbind());
        }
        Ok(views)
    }

    /// Makes the place of `parameter` in its bucket its gradient, if it has such a place and loses nothing by that.
    pub fn adopt(&self, py: Python<'_>, parameter: usize, slot: &Slot) -> PyResult<()> {
        let Some(view) = self.by_parameter.get(&parameter) else { return Ok(()) };
        if let Some(grad) = slot.grad(py)?
            && (has_history(&grad)? || view.is(&grad)?)
        {
            return Ok(());
        }
        if slot.has_declared_strides(py)? {
            slot.tensor.bind(py).setattr(intern!(py, "grad"), view.tensor.call_method0(py, intern!(py, "detach"))?)?;
        }
        Ok(())
    }

    /// Moves the gradient of `parameter` out of its bucket, whose sum must not change it if no rank has a new one.
    pub fn evict(&self, py: Python<'_>, parameter: usize, slot: &Slot) -> PyResult<()> {
        let Some(view) = self.by_parameter.get(&parameter) else { return Ok(()) };
        match slot.grad(py)? {
            Some(grad) if view.is(&grad)? => slot.tensor.bind(py).setattr("grad", grad.call_method0("clone")?),
            _ => Ok(()),
        }
    }
}

impl View {
    fn is(&self, grad: &Bound<'_, PyAny>) -> PyResult<bool> {
        Ok(!is_sparse(grad)? && address_of(grad)? == self.address)
    }
}
