//! A bucket on a CUDA device.
//!
//! NCCL needs its calls in one order on all ranks, and in one order with those of the trainer's own communicators. So
//! they are made on the trainer's thread, and before the ranks have said which parameters they used: the whole bucket
//! is summed, and what was not used is left in it.

use std::sync::Arc;

use bucketline_collectives::{Call, Channel, Result};
use bucketline_cuda::{DeviceCoo, DeviceSlice, Event, Flag, Gpu, Parcel, Passage, StreamId, Stretch};

use super::context::Context;
use super::dense::reduce_by_guest;
use super::usage::{Note, Usage};
use crate::plan::Bucket;
use crate::{BucketTiming, Layout, Parameter, Reduced, Total};

/// One device in one step.
#[derive(Clone)]
pub struct DeviceStep {
    pub gpu: Arc<Gpu>,
    /// The start of backward.
    pub origin: Event,
    /// Is set if one of this rank's gradients is infinite or NaN.
    pub overflow: Flag,
}

impl DeviceStep {
    pub fn new(gpu: &Arc<Gpu>, stream: StreamId) -> Result<Self> {
        gpu.check()?;
        Ok(Self { gpu: Arc::clone(gpu), origin: gpu.mark(stream)?, overflow: gpu.flag()? })
    }
}

/// The events that time a bucket.
pub struct Marks {
    pub origin: Event,
    pub first: Option<Event>,
    pub ready: Option<Event>,
    pub stretch: Stretch,
}

enum Cargo {
    /// The trainer's gradients themselves, until they are packed.
    Dense(Vec<Option<DeviceSlice>>),
    Launched(Parcel),
    Sparse(Vec<DeviceCoo>),
}

pub struct DeviceLoad {
    device: DeviceStep,
    cargo: Cargo,
    first: Option<Event>,
    ready: Option<Event>,
}

impl DeviceLoad {
    pub fn new(device: &DeviceStep, bucket: &Bucket, parameters: &[Parameter]) -> Self {
        let shapes = bucket.members.iter().map(|member| &parameters[member.parameter].shape);
        let cargo = match bucket.layout {
            Layout::Dense => Cargo::Dense(vec![None; shapes.len()]),
            Layout::Sparse => Cargo::Sparse(shapes.map(|shape| DeviceCoo::empty(bucket.dtype, shape)).collect()),
        };
        Self { device: device.clone(), cargo, first: None, ready: None }
    }

    pub fn put_nothing(&mut self, position: usize) {
        match &mut self.cargo {
            Cargo::Dense(held) => held[position] = None,
            Cargo::Sparse(tables) => {
                tables[position] = DeviceCoo::empty(tables[position].dtype, &tables[position].shape)
            }
            Cargo::Launched(_) => {}
        }
    }

    /// Says whether the bucket takes a dense gradient.
    pub fn put_dense(&mut self, position: usize, gradient: &DeviceSlice) -> Result<bool> {
        let Cargo::Dense(held) = &mut self.cargo else { return Ok(false) };
        held[position] = Some(gradient.clone());
        if self.first.is_none() {
            self.first = Some(self.device.gpu.mark(gradient.stream())?);
        }
        Ok(true)
    }

    /// Says whether the bucket takes a sparse gradient.
    pub fn put_sparse(&mut self, position: usize, gradient: &DeviceCoo) -> Result<bool> {
        let Cargo::Sparse(tables) = &mut self.cargo else { return Ok(false) };
        tables[position] = gradient.clone();
        if let Some((_, values)) = &gradient.parts {
            let now = self.ready.insert(self.device.gpu.mark(values.stream())?);
            self.first.get_or_insert_with(|| now.clone());
        }
        Ok(true)
    }

    /// Queues the packing and the sum of a dense bucket that no guest reduces, once.
    pub fn launch(&mut self, bucket: &Bucket, name: &str) -> Result<()> {
        if let Cargo::Dense(held) = &self.cargo
            && !bucket.waits_for_device()
        {
            let mut parcel = pack(&self.device, bucket, held)?;
            parcel.all_reduce(&self.device.gpu, name)?;
            self.cargo = Cargo::Launched(parcel);
        }
        Ok(())
    }

    /// The collective, after the launch. It calls NCCL only for a bucket that could not be launched, and only if all
    /// ranks brought theirs.
    pub fn reduce(
        self,
        (channel, call): (&mut Channel, Call<'_>),
        (bucket, note): (&Bucket, &Note),
        context: &Context,
        timing: &mut BucketTiming,
    ) -> Result<(Usage, Vec<Reduced>, Marks)> {
        let Self { device, cargo, first, ready } = self;
        let (gpu, usage) = (&*device.gpu, Usage::agreed(&channel.gather_messages(call, note)?));
        let marks = |ready, stretch| Marks { origin: device.origin.clone(), first, ready, stretch };
        let parcel = match cargo {
            Cargo::Launched(parcel) => parcel,
            Cargo::Dense(held) => {
                let mut by_guest = || -> Result<Parcel> {
                    let (mut parcel, mut is_done) = (pack(&device, bucket, &held)?, usage.positions.is_empty());
                    if !is_done {
                        parcel.reduce_on_host(gpu, |values| {
                            is_done = reduce_by_guest(channel, call, (bucket, values), &usage, context)?;
                            Ok(is_done)
                        })?;
                    }
                    if is_done { Ok(parcel) } else { parcel.all_reduce(gpu, call.name).map(|()| parcel) }
                };
                by_guest().map_err(|error| channel.fail(error))?
            }
            Cargo::Sparse(tables) => {
                let names: Vec<_> =
                    usage.members(bucket).map(|member| format!("the gradient of {}", member.name)).collect();
                let wanted: Vec<_> =
                    names.iter().zip(&usage.positions).map(|(name, &at)| (&**name, &tables[at])).collect();
                let how = (bucket.recipe.total.over(usage.ranks), bucket.recipe.sparse);
                let (results, stretch) =
                    gpu.all_reduce_sparse((channel, call), how, &wanted, Some(&device.overflow))?;
                timing.bytes_sent = results.iter().map(|result| result.bytes_sent).sum();
                timing.rows = Some(results.iter().map(|result| result.count() as u64).sum());
                timing.strategy = results.first().map(|result| result.strategy);
                return Ok((usage, results.into_iter().map(Reduced::DeviceSparse).collect(), marks(ready, stretch)));
            }
        };
        timing.bytes_sent = parcel.bytes_sent;
        let marks = marks(Some(parcel.packed.clone()), parcel.stretch.clone());
        let portions = parcel.into_portions(usage.members(bucket).map(|member| member.range.clone()), usage.ranks);
        Ok((usage, portions.into_iter().map(Reduced::DeviceDense).collect(), marks))
    }
}

fn pack(device: &DeviceStep, bucket: &Bucket, held: &[Option<DeviceSlice>]) -> Result<Parcel> {
    let Bucket { dtype, recipe, .. } = *bucket;
    let passage = Passage {
        dtype,
        wire: recipe.wire.unwrap_or(dtype.real()),
        predivide: recipe.predivide,
        is_mean: recipe.total == Total::Mean,
        accumulate_f32: recipe.accumulate_f32,
    };
    let parts: Vec<_> =
        held.iter().zip(&bucket.members).map(|(held, member)| (held.as_ref(), member.range.clone())).collect();
    device.gpu.pack(passage, &parts, &device.overflow)
}
