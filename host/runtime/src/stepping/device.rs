//! A bucket on a CUDA device.
//!
//! NCCL needs its calls in one order on all ranks, and in one order with those of the trainer's own communicators. So
//! they are made on the trainer's thread, and before the ranks have said which parameters they used: the whole bucket
//! is summed, and what was not used is left in it.

use std::sync::Arc;

use bucketline_collectives::{Call, Channel, Error, Result};
use bucketline_cuda::{
    DeviceCoo, DeviceSlice, DeviceTable, Event, Gpu, PackedBucket, Part, Passage, StreamId, Stretch, Words,
};

use super::context::Context;
use super::dense::reduce_by_guest;
use super::shares::Shares;
use super::usage::{Note, Usage};
use crate::plan::{Bucket, Member};
use crate::sparse::{DeviceReduction, all_reduce_on_device};
use crate::{BucketTiming, DType, Layout, Parameter, Reduced};

/// One device in one step.
#[derive(Clone)]
pub struct DeviceStep {
    pub gpu: Arc<Gpu>,
    /// The start of backward.
    pub origin: Event,
    /// The trainer's stream then.
    pub stream: StreamId,
    /// A word for each parameter, which is set if this rank's gradient is infinite or NaN.
    pub overflows: Words,
    parameters: usize,
}

impl DeviceStep {
    pub fn new(gpu: &Arc<Gpu>, stream: StreamId, parameters: usize) -> Result<Self> {
        gpu.check()?;
        Ok(Self {
            gpu: Arc::clone(gpu),
            origin: gpu.mark(stream)?,
            stream,
            overflows: gpu.words(parameters)?,
            parameters,
        })
    }

    pub fn has_overflowed(&self) -> bool {
        (0..self.parameters).any(|parameter| self.overflows.get(parameter) != 0)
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
    Launched(PackedBucket),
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
    pub fn launch(&mut self, bucket: &Bucket, name: &str, context: &Context) -> Result<u64> {
        let Cargo::Dense(held) = &self.cargo else { return Err(not_launched()) };
        let DeviceStep { gpu, overflows, .. } = &self.device;
        let mut passage = Passage { weight: context.weight / context.unit_weight, ..bucket.passage(self.in_place) };
        if passage.wire == DType::F16 {
            // With more it could overflow, so the bucket will be summed again.
            passage.weight = passage.weight.min(1.0);
        }
        let packed_bucket =
            gpu.all_reduce_bucket(name, passage, &parts(bucket, held), self.memory.as_ref(), overflows)?;
        let bytes_sent = packed_bucket.bytes_sent;
        self.cargo = Cargo::Launched(packed_bucket);
        Ok(bytes_sent)
    }

    /// Those of `members` in a launched bucket. `unit` is the weight that would have gone in unchanged.
    pub fn results<'a>(
        self,
        members: impl Iterator<Item = &'a Member>,
        shares: Shares,
        unit: f64,
    ) -> Result<(Vec<Reduced>, Marks)> {
        let Cargo::Launched(packed_bucket) = self.cargo else { return Err(not_launched()) };
        let (ready, stretch) = (Some(packed_bucket.packed.clone()), packed_bucket.stretch.clone());
        let portions =
            packed_bucket.into_portions(members.map(|member| member.range.clone()), shares.ranks, unit / shares.mean);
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
        let DeviceStep { gpu, origin, overflows, .. } = &self.device;
        let usage = Usage::agreed(&channel.gather_messages(call, note)?);
        let (weight, mut unit) = (usage.shares.factor(note.weight), context.unit_weight);
        match &self.cargo {
            Cargo::Launched(_) => {}
            Cargo::Dense(held) => {
                let passage = Passage { weight, ..bucket.passage(false) };
                unit = usage.shares.mean;
                let by_guest = |values: &mut [u8]| {
                    Ok(usage.positions.is_empty() || reduce_by_guest(channel, call, (bucket, values), &usage, context)?)
                };
                let packed_bucket = gpu
                    .reduce_bucket_on_host(call.name, passage, &parts(bucket, held), overflows, by_guest)
                    .map_err(|error| channel.fail(error))?;
                timing.bytes_sent = packed_bucket.bytes_sent;
                self.cargo = Cargo::Launched(packed_bucket);
            }
            Cargo::Sparse(tables) => {
                let names: Vec<_> =
                    usage.members(bucket).map(|member| format!("the gradient of {}", member.name)).collect();
                let table = |(name, &at): (_, &usize)| {
                    let overflow = Some(overflows.flag(bucket.members[at].parameter));
                    DeviceTable { name, entries: &tables[at], weight, overflow }
                };
                let wanted: Vec<_> = names.iter().map(String::as_str).zip(&usage.positions).map(table).collect();
                let op = bucket.recipe.total.over(usage.shares.ranks);
                let DeviceReduction { tables: results, strategy, bytes_sent, stretch } =
                    all_reduce_on_device(gpu, channel, call, op, bucket.recipe.sparse, &wanted)?;
                timing.bytes_sent = bytes_sent;
                timing.rows = Some(results.iter().map(|result| result.count() as u64).sum());
                timing.strategy = results.first().map(|_| strategy);
                let marks = Marks { origin: origin.clone(), first: self.first, ready: self.ready, stretch };
                return Ok((usage, results.into_iter().map(Reduced::DeviceSparse).collect(), marks));
            }
        }
        let (results, marks) = self.results(usage.members(bucket), usage.shares, unit)?;
        Ok((usage, results, marks))
    }
}

fn parts<'a>(bucket: &Bucket, held: &'a [Option<DeviceSlice>]) -> Vec<Part<'a>> {
    held.iter()
        .zip(&bucket.members)
        .map(|(held, member)| Part { gradient: held.as_ref(), bytes: member.range.clone(), word: member.parameter })
        .collect()
}

pub fn not_launched() -> Error {
    Error::Internal("a bucket that no device sums was taken for one".into())
}
