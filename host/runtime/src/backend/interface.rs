//! The interface that the CPU and CUDA implement. Nothing above it asks which one it has.

use std::ops::Range;
use std::sync::Arc;

use bucketline_collectives::{self as collectives, Call, Channel, Lease};
use bucketline_core::plan::Bucket;
use bucketline_core::{BucketHeader, DType, Device, Parameter, Scaling, SparseStrategy, Sum};
use bucketline_cuda::DeviceSlice;
use bucketline_kernels::{Op, Sketch};

use super::for_policy::PolicyBackend;
use crate::sparse::Travel;
use crate::{Gradient, Reduced, Result, Trainer};

/// What a device may still be working out. The host runs ahead of it, and asks again in a later step.
pub trait Later<T>: Send + Sync {
    fn get(&self) -> collectives::Result<Option<T>>;

    fn wait(&self) -> collectives::Result<()> {
        Ok(())
    }
}

pub struct Ready<T>(pub T);

impl<T: Clone + Send + Sync> Later<T> for Ready<T> {
    fn get(&self) -> collectives::Result<Option<T>> {
        Ok(Some(self.0.clone()))
    }
}

/// A step by a device's own clock.
pub struct StepTimes {
    pub interval_us: Option<u64>,
    pub backward_us: u64,
    pub overflowed: bool,
}

/// When a bucket had its first gradient and its last, and when its collective started and ended, by a device's clock.
pub type BucketTimes = [u64; 4];

/// What a buffer is for.
#[derive(Clone, Copy)]
pub enum Purpose<'a> {
    /// The plan's bucket of that index, in backward. It may be summed in the trainer's memory.
    Backward(usize, Option<&'a DeviceSlice>),
    /// A bucket in the tail, with its index if it is one of the plan's.
    Tail(Option<usize>),
}

/// One of a model's devices.
pub trait Backend: Send {
    /// A step of a model with that many `parameters` begins.
    fn begin_step(&mut self, trainer: &dyn Trainer, parameters: usize) -> Result<()>;

    fn open_dense(&mut self, bucket: &Arc<Bucket>, purpose: Purpose<'_>) -> Result<Box<dyn DenseBuffer>>;

    fn open_sparse(&mut self, bucket: &Arc<Bucket>, parameters: &[Parameter]) -> Result<Box<dyn SparseBuffer>>;

    /// Looks at gradients that go into no buffer, as [`Buffer::put`] would. Returns those known not to be finite.
    fn inspect(&mut self, parameters: &[usize], dtype: DType, trainer: &mut dyn Trainer) -> Result<Vec<usize>>;

    /// A sketch of each of `runs`, which are some bytes of a tensor. Nothing if they cannot be read now.
    fn sketch(&self, dtype: DType, runs: &[(Gradient<'_>, Range<usize>)]) -> Option<Box<dyn Later<Vec<Sketch>>>>;

    /// All of the step's buffers have been opened.
    fn release_spare_memory(&mut self) {}

    /// No later bucket has the layout of one so far.
    fn forget_buffers(&mut self) {}

    /// Whether the trainer keeps the gradients of `parameter` from step to step.
    fn is_kept(&self, _parameter: usize) -> bool {
        false
    }

    /// Returns the step's times, if the device has a clock of its own.
    fn end_backward(&mut self, _trainer: &dyn Trainer) -> Result<Option<Box<dyn Later<StepTimes>>>> {
        Ok(None)
    }

    /// The parameters whose gradients are not finite, unless [`Buffer::put`] has said so at once.
    fn find_overflows(&self) -> Result<Option<Box<dyn Later<Vec<usize>>>>> {
        Ok(None)
    }

    /// A collective call that ends a step, after which no aborted collective can pass for a result.
    fn confirm(&self, _step: u64) -> collectives::Result<()> {
        Ok(())
    }

    /// Keeps the trainer's next work, such as clearing its gradients, away from buckets that are summed in place.
    fn hold_trainer_back(&self) -> Result<()> {
        Ok(())
    }
}

/// A model's backends: the CPU, and then its other devices in order.
pub struct Backends(pub Vec<Box<dyn Backend>>);

impl Backends {
    pub fn of(&mut self, device: Device) -> &mut dyn Backend {
        &mut *self.0[match device {
            Device::Cpu => 0,
            Device::Cuda(number) => 1 + number,
        }]
    }
}

/// The memory of one bucket in one step.
pub trait Buffer: Send {
    /// Takes the gradient of the member at `position`, or zeros, in place of any before it. A device may read it only
    /// when the bucket is reduced. Returns false if it is known not to be finite.
    fn put(&mut self, position: usize, parameter: &Parameter, gradient: Option<Gradient<'_>>) -> Result<bool>;

    /// The sum of the squares of the gradients that it has been given, unless this device does not measure them in
    /// that `step`. It must come before they are encoded.
    fn squares(&self, _step: u64) -> Option<Box<dyn Later<f64>>> {
        None
    }
}

/// The results of some of a bucket's members, in their order.
pub struct Results {
    pub values: Vec<Reduced>,
    /// The positions among those of the ones that are known not to be finite, if that was asked.
    pub not_finite: Vec<usize>,
    /// What has been sent by other means than the channel.
    pub bytes_sent: u64,
    pub times: Option<Box<dyn Later<BucketTimes>>>,
}

/// Given all ranks' headers, the sum to make and the bytes to make it of.
pub type Decide<'a> = dyn FnMut(&[BucketHeader]) -> (Sum, Vec<Range<usize>>) + 'a;

/// A dense bucket goes through `encode`, then `sum` or a policy's own reduction, then `decode`. A backend fuses what it can.
pub trait DenseBuffer: Buffer {
    /// The place of the member at `position`, if a tensor in main memory can be a view of it.
    fn lease(&self, _position: usize) -> Option<Lease> {
        None
    }

    /// Later calls leave the trainer's gradients as they are.
    fn spare_trainers_memory(&mut self) {}

    /// Scales those `ranges` of bytes, and converts them to the type that they travel in.
    fn encode(&mut self, ranges: &[Range<usize>], scaling: Scaling, wire: DType) -> collectives::Result<()>;

    /// From a sample, the relative error that the conversion makes in what has been encoded, if the host can see that.
    fn rounding_error(&self) -> Option<f32> {
        None
    }

    /// Sums what has been encoded over the ranks. A bucket that is launched ahead has no `channel`.
    fn sum(&mut self, channel: Option<&mut Channel>, name: &str, sum: Sum) -> collectives::Result<()>;

    /// Gathers the ranks' headers, and makes the sum that `decide` gives of the values as they are.
    fn sum_with_headers(
        &mut self,
        channel: &mut Channel,
        name: &str,
        header: BucketHeader,
        decide: &mut Decide<'_>,
    ) -> collectives::Result<Vec<BucketHeader>>;

    /// What a policy reduces the encoded bucket with.
    fn for_policy(&mut self) -> collectives::Result<Box<dyn PolicyBackend + '_>>;

    /// Converts the members at `positions` back, and scales them.
    fn decode(self: Box<Self>, positions: &[usize], scaling: Scaling, checks: bool) -> collectives::Result<Results>;
}

/// How a sparse bucket is reduced.
pub struct SparseSum<'a> {
    /// Those of the tables that some rank used.
    pub positions: &'a [usize],
    /// This rank's rows are multiplied by this.
    pub factor: f64,
    pub op: Op,
    pub travel: Travel,
    /// Whether to look for results that are not finite.
    pub checks: bool,
}

/// The results of a sparse bucket.
pub struct SparseResults {
    pub results: Results,
    /// The rows that some rank touched, and how they travelled if there was a table.
    pub rows: u64,
    pub strategy: Option<SparseStrategy>,
}

pub trait SparseBuffer: Buffer {
    fn reduce(
        self: Box<Self>,
        channel: &mut Channel,
        call: Call<'_>,
        sum: SparseSum<'_>,
    ) -> collectives::Result<SparseResults>;
}
