//! How gradients pass between the trainer and the reducer.

use std::time::Duration;

use bucketline_collectives::Lease;
use bucketline_core::{HookBucket, Layout};
use bucketline_cuda::{DeviceCoo, DeviceRows, DeviceSlice, Portion, StreamId};
use bucketline_kernels::Coo;

use crate::Result;
use crate::sparse::SparseTensor;

/// One rank's gradient for a parameter, borrowed while it is copied.
#[derive(Clone, Copy)]
pub enum Gradient<'a> {
    /// Every element, in an order that all ranks share.
    Dense(&'a [u8]),
    /// Some rows.
    Sparse(Coo<'a>),
    /// Every element, on the parameter's CUDA device. It is read only when its bucket is launched.
    DeviceDense(&'a DeviceSlice),
    /// Some rows, likewise.
    DeviceSparse(&'a DeviceCoo),
}

impl Gradient<'_> {
    pub(crate) fn layout(self) -> Layout {
        match self {
            Self::Dense(_) | Self::DeviceDense(_) => Layout::Dense,
            Self::Sparse(_) | Self::DeviceSparse(_) => Layout::Sparse,
        }
    }
}

/// The mean of a parameter's gradients over the ranks.
pub enum Reduced {
    /// Its place in a bucket. Unless buffers are used in place, that is not overwritten while the lease lives.
    Dense(Lease),
    /// The rows that some rank touched.
    Sparse(SparseTensor),
    /// Its place in a bucket on a device, to be [delivered](bucketline_cuda::Gpu::deliver).
    DeviceDense(Portion),
    /// The rows that some rank touched, on a device.
    DeviceSparse(DeviceRows),
}

/// Is shown a parameter's index and its gradient, if it has one.
pub type Visitor<'a> = dyn FnMut(usize, Option<Gradient<'_>>) -> Result<()> + Send + 'a;

/// What a step asks of the trainer.
pub trait Trainer {
    /// Calls `visit` for each of `parameters` in turn. With `densify`, a sparse gradient is shown as a dense one.
    fn read(&mut self, parameters: &[usize], densify: bool, visit: &mut Visitor<'_>) -> Result<()>;

    /// Gives a bucket of the trainer's gradients to the communication hook. It replaces an earlier call for that index.
    fn start_hook(&mut self, _bucket: &HookBucket) -> Result<()> {
        Ok(())
    }

    /// Waits for that call, and puts its result into the gradients. Returns how long the call took.
    fn finish_hook(&mut self, _bucket: &HookBucket) -> Result<Duration> {
        Ok(Duration::ZERO)
    }

    /// Waits for the calls that have been started, and drops their results.
    fn drop_hooks(&mut self) -> Result<()> {
        Ok(())
    }

    /// Whether it has an optimizer that shows its steps, though that may have made none yet. It may be slow.
    fn has_optimizer(&self) -> bool {
        false
    }

    /// Its current stream on each device.
    fn streams(&self) -> &[StreamId] {
        &[]
    }

    /// As a step begins, its memory for each of [`StepMachine::in_place_buckets`](bucketline_core::StepMachine).
    fn memories(&self) -> &[DeviceSlice] {
        &[]
    }
}

/// A trainer with no gradient to show.
impl Trainer for () {
    fn read(&mut self, parameters: &[usize], _: bool, visit: &mut Visitor<'_>) -> Result<()> {
        parameters.iter().try_for_each(|&parameter| visit(parameter, None))
    }
}
