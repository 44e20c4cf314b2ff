//! How gradients pass between the trainer and the reducer.

use bucketline_collectives::Lease;
use bucketline_cuda::{DeviceCoo, DeviceRows, DeviceSlice, Portion};
use bucketline_kernels::Coo;

use crate::sparse::SparseTensor;
use crate::{Layout, Result};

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
    pub(crate) fn layout(&self) -> Layout {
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
    /// Its place in a bucket on a device, to be [delivered](bucketline_cuda::deliver).
    DeviceDense(Portion),
    /// The rows that some rank touched, on a device.
    DeviceSparse(DeviceRows),
}

/// Is shown a parameter's index and its gradient, if it has one.
pub type Visitor<'a> = dyn FnMut(usize, Option<Gradient<'_>>) -> Result<()> + Send + 'a;

/// The trainer's gradients as they are when backward ends.
pub trait Gradients {
    /// Calls `visit` for each of `parameters` in turn. With `densify`, a sparse gradient is shown as a dense one.
    fn read(&mut self, parameters: &[usize], densify: bool, visit: &mut Visitor<'_>) -> Result<()>;

    /// Whether the trainer has an optimizer that shows its steps, though it may have made none yet. It may be slow.
    fn has_optimizer(&self) -> bool {
        false
    }

    /// Whether this rank has run out of input or skips its batch, and takes part with no gradient.
    fn has_joined(&self) -> bool {
        false
    }
}

/// A bucket for a [`Hook`]. A sparse one has one parameter.
pub struct HookBucket<'a> {
    /// Counts from 0 in each step, and means the same bucket in every step.
    pub index: usize,
    /// Whether this is the step's last bucket.
    pub is_last: bool,
    /// The layout to reduce it in.
    pub layout: Layout,
    /// Its parameters, each with whether any rank used it. One that none did must be left as it is.
    pub members: &'a [(usize, bool)],
    /// What this rank's gradients must be multiplied by, for a mean over all ranks to follow the ranks' weights.
    pub factor: f64,
}

/// Reduces buckets in the reducer's stead, from the trainer's gradients and into them.
pub trait Hook {
    /// Is called for the same buckets in the same order on every rank.
    fn reduce(&mut self, bucket: HookBucket<'_>) -> Result<()>;
}
