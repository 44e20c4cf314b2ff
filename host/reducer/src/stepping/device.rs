//! A bucket on a CUDA device.
//!
//! NCCL needs its calls in one order on all ranks, and in one order with those of the trainer's own communicators. So
//! they are made on the trainer's thread, and before the ranks have said which parameters they used: the whole bucket
//! is summed, and what was not used is left in it.

use std::sync::Arc;

use bucketline_collectives::{Call, Channel, Error, Result};
use bucketline_cuda::{DeviceCoo, DeviceSlice, Event, Flag, Gpu, Parcel, Part, StreamId, Stretch};

use super::context::Context;
use super::dense::reduce_by_guest;
use super::usage::{Note, Usage};
use crate::plan::{Bucket, Member};
use crate::{BucketTiming, Layout, Parameter, Reduced};

/// One device in one step.
#[derive(Clone)]
pub struct DeviceStep {
    pub gpu: Arc<Gpu>,
    /// The start of backward.
    pub origin: Event,
    /// The trainer's stream then.
    pub stream: StreamId,
    /// Is set if one of this rank's gradients is infinite or NaN.
    pub overflow: Flag,
}

impl DeviceStep {
    pub fn new(gpu: &Arc<Gpu>, stream: StreamId) -> Result<Self> {
        gpu.check()?;
        Ok(Self { gpu: Arc::clone(gpu), origin: gpu.mark(stream)?, stream, overflow: gpu.flag()? })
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
    /// Whether the ranks sum it in place, and the trainer's memory for that.
    in_place: bool,
    memory: Option<DeviceSlice>,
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
        Self { device: device.clone(), cargo, in_place: false, memory: None, first: None, ready: None }
    }

    pub fn place_in(&mut self, memory: &DeviceSlice) {
        (self.in_place, self.memory) = (true, Some(memory.clone()));
    }

    /// A later launch leaves the trainer's gradients as they are.
    pub fn spare_trainers_memory(&mut self) {
        self.memory = None;
    }

    pub fn is_launched(&self) -> bool {
        matches!(self.cargo, Cargo::Launched(_))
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

    /// Queues the packing and the sum of a dense bucket. Returns the bytes that it will send.
    pub fn launch(&mut self, bucket: &Bucket, name: &str) -> Result<u64> {
        let Cargo::Dense(held) = &self.cargo else { return Err(not_launched()) };
        let (DeviceStep { gpu, overflow, .. }, passage) = (&self.device, bucket.passage(self.in_place));
        let parcel = gpu.all_reduce_bucket(name, passage, &parts(bucket, held), self.memory.as_ref(), overflow)?;
        let bytes_sent = parcel.bytes_sent;
        self.cargo = Cargo::Launched(parcel);
        Ok(bytes_sent)
    }

    /// Those of `members` in a launched bucket. A mean is over `ranks`.
    pub fn results<'a>(self, members: impl Iterator<Item = &'a Member>, ranks: usize) -> Result<(Vec<Reduced>, Marks)> {
        let Cargo::Launched(parcel) = self.cargo else { return Err(not_launched()) };
        let (ready, stretch) = (Some(parcel.packed.clone()), parcel.stretch.clone());
        let portions = parcel.into_portions(members.map(|member| member.range.clone()), ranks);
        let marks = Marks { origin: self.device.origin, first: self.first, ready, stretch };
        Ok((portions.into_iter().map(Reduced::DeviceDense).collect(), marks))
    }

    /// The collective of a bucket that has an exchange of its own. It calls NCCL only for one that could not be
    /// launched, and only if all ranks brought theirs.
    pub fn reduce(
        mut self,
        (channel, call): (&mut Channel, Call<'_>),
        (bucket, note): (&Bucket, &Note),
        context: &Context,
        timing: &mut BucketTiming,
    ) -> Result<(Usage, Vec<Reduced>, Marks)> {
        let DeviceStep { gpu, origin, overflow, .. } = &self.device;
        let usage = Usage::agreed(&channel.gather_messages(call, note)?);
        match &self.cargo {
            Cargo::Launched(_) => {}
            Cargo::Dense(held) => {
                let by_guest = |values: &mut [u8]| {
                    Ok(usage.positions.is_empty() || reduce_by_guest(channel, call, (bucket, values), &usage, context)?)
                };
                let parcel = gpu
                    .reduce_bucket_on_host(call.name, bucket.passage(false), &parts(bucket, held), overflow, by_guest)
                    .map_err(|error| channel.fail(error))?;
                timing.bytes_sent = parcel.bytes_sent;
                self.cargo = Cargo::Launched(parcel);
            }
            Cargo::Sparse(tables) => {
                let names: Vec<_> =
                    usage.members(bucket).map(|member| format!("the gradient of {}", member.name)).collect();
                let wanted: Vec<_> =
                    names.iter().zip(&usage.positions).map(|(name, &at)| (&**name, &tables[at])).collect();
                let how = (bucket.recipe.total.over(usage.ranks), bucket.recipe.sparse);
                let (results, stretch) = gpu.all_reduce_sparse((channel, call), how, &wanted, Some(overflow))?;
                timing.bytes_sent = results.iter().map(|result| result.bytes_sent).sum();
                timing.rows = Some(results.iter().map(|result| result.count() as u64).sum());
                timing.strategy = results.first().map(|result| result.strategy);
                let marks = Marks { origin: origin.clone(), first: self.first, ready: self.ready, stretch };
                return Ok((usage, results.into_iter().map(Reduced::DeviceSparse).collect(), marks));
            }
        }
        let (results, marks) = self.results(usage.members(bucket), usage.ranks)?;
        Ok((usage, results, marks))
    }
}

fn parts<'a>(bucket: &Bucket, held: &'a [Option<DeviceSlice>]) -> Vec<Part<'a>> {
    held.iter().zip(&bucket.members).map(|(held, member)| (held.as_ref(), member.range.clone())).collect()
}

pub fn not_launched() -> Error {
    Error::Internal("a bucket that no device sums was taken for one".into())
}
