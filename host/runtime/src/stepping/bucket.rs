//! One bucket in one step: it is filled, and then reduced.

use std::sync::Arc;
use std::time::SystemTime;

use bucketline_collectives::{self as collectives, Call, Channel, Lease, Segment};
use bucketline_cuda::DeviceSlice;
use bucketline_kernels::{all_finite, copy_and_check_on};

use super::context::Context;
use super::dense::Dense;
use super::device::{DeviceLoad, Marks, not_launched};
use super::shares::Shares;
use super::usage::{Note, Status, Usage};
use crate::plan::{Bucket, Member};
use crate::sparse::Coalesced;
use crate::{BucketTiming, Device, Error, Gradient, Layout, Parameter, Reduced, Result};

enum Load {
    Dense(Segment),
    Sparse(Vec<Coalesced>),
    Device(Box<DeviceLoad>),
}

pub struct Filling {
    pub bucket: Arc<Bucket>,
    load: Load,
    statuses: Vec<Option<Status>>,
    missing: usize,
    pub timing: BucketTiming,
}

pub struct Outcome {
    pub timing: BucketTiming,
    /// On a device, what will give its times.
    pub marks: Option<Marks>,
    pub segment: Option<Segment>,
    pub reduced: Vec<(usize, Reduced)>,
}

impl Filling {
    pub fn new(
        bucket: &Arc<Bucket>,
        parameters: &[Parameter],
        context: &Context,
        allocate: impl FnOnce() -> collectives::Result<Segment>,
    ) -> Result<Self> {
        let shapes = bucket.members.iter().map(|member| &parameters[member.parameter].shape);
        let load = match (bucket.device, bucket.layout) {
            (Device::Cuda(number), _) => {
                Load::Device(DeviceLoad::new(&context.devices[number], bucket, parameters).into())
            }
            (Device::Cpu, Layout::Dense) => Load::Dense(allocate()?),
            (Device::Cpu, Layout::Sparse) => {
                Load::Sparse(shapes.map(|shape| Coalesced::empty(bucket.dtype, shape)).collect())
            }
        };
        let missing = bucket.members.len();
        Ok(Self {
            bucket: Arc::clone(bucket),
            load,
            statuses: vec![None; missing],
            missing,
            timing: BucketTiming::default(),
        })
    }

    /// Has a dense bucket on a device summed in the trainer's `memory`.
    pub fn place_in(&mut self, memory: &DeviceSlice) {
        if let Load::Device(load) = &mut self.load {
            load.place_in(memory);
        }
    }

    pub fn is_full(&self) -> bool {
        self.missing == 0
    }

    /// Whether a device has been given it.
    pub fn is_launched(&self) -> bool {
        matches!(&self.load, Load::Device(load) if load.is_launched())
    }

    /// The parameters for which a new gradient has been put in, or else the others.
    pub fn members_that_are_used(&self, are_used: bool) -> impl Iterator<Item = usize> {
        let members = self.bucket.members.iter().zip(&self.statuses);
        members
            .filter(move |(_, status)| (**status == Some(Status::Used)) == are_used)
            .map(|(member, _)| member.parameter)
    }

    /// The parameters that have not been put in.
    pub fn missing(&self) -> impl Iterator<Item = usize> {
        let members = self.bucket.members.iter().zip(&self.statuses);
        members.filter(|(_, status)| status.is_none()).map(|(member, _)| member.parameter)
    }

    /// Copies in the gradient of the member at `position`, replacing any before it. Returns false if its layout does
    /// not fit, in which case no rank reduces that parameter here.
    pub fn put(
        &mut self,
        position: usize,
        parameter: &Parameter,
        gradient: Option<Gradient<'_>>,
        is_new: bool,
        context: &Context,
    ) -> Result<bool> {
        let (now_us, mut is_finite) = (context.now_us(), true);
        let range = self.bucket.members[position].range.clone();
        let mut status = if is_new && gradient.is_some() { Status::Used } else { Status::Idle };
        let misfit = || Error::Misuse(format!("the gradient of {} no longer has its type and shape", parameter.name));
        match (&mut self.load, gradient) {
            (Load::Dense(segment), None) => segment.bytes_mut()[range].fill(0),
            (Load::Dense(_), Some(Gradient::Dense(bytes))) if bytes.len() != range.len() => return Err(misfit()),
            (Load::Dense(segment), Some(Gradient::Dense(bytes))) => {
                // A gradient that is a view of the bucket is there already.
                is_finite = if std::ptr::eq(bytes, &segment.bytes()[range.clone()]) {
                    all_finite(parameter.dtype, bytes)
                } else {
                    copy_and_check_on(context.threads, parameter.dtype, bytes, &mut segment.bytes_mut()[range])
                };
            }
            (Load::Sparse(tables), None) => tables[position] = Coalesced::empty(parameter.dtype, &parameter.shape),
            (Load::Sparse(tables), Some(Gradient::Sparse(rows))) => {
                if (rows.dtype, rows.shape) != (parameter.dtype, &parameter.shape) {
                    return Err(misfit());
                }
                tables[position] = Coalesced::new(&format!("the gradient of {}", parameter.name), &rows);
                is_finite = all_finite(rows.dtype, rows.values);
            }
            (Load::Device(load), None) => load.put_nothing(position),
            (Load::Device(load), Some(Gradient::DeviceDense(slice))) => {
                if slice.bytes() != parameter.bytes() {
                    return Err(misfit());
                }
                status = if load.put_dense(position, slice)? { status } else { Status::Withheld };
            }
            (Load::Device(load), Some(Gradient::DeviceSparse(rows))) => {
                if (rows.dtype, &rows.shape) != (parameter.dtype, &parameter.shape) {
                    return Err(misfit());
                }
                status = if load.put_sparse(position, rows)? { status } else { Status::Withheld };
            }
            _ => status = Status::Withheld,
        }
        if !is_finite {
            context.findings.lock().own.push(self.bucket.members[position].parameter);
        }
        if self.missing == self.statuses.len() {
            self.timing.first_us = now_us;
        }
        self.missing -= usize::from(self.statuses[position].replace(status).is_none());
        self.timing.ready_us = now_us;
        self.timing.last_parameter =
            if status == Status::Used { Some(position as u32) } else { self.timing.last_parameter };
        Ok(status != Status::Withheld)
    }

    /// Forgets what was put in. No rank reduces a member that one rank has not put in.
    pub fn withhold(&mut self) {
        self.statuses.fill(None);
        if let Load::Device(load) = &mut self.load {
            load.spare_trainers_memory();
        }
    }

    /// The place of the member at `position`, in a dense bucket.
    pub fn lease(&self, position: usize) -> Option<Lease> {
        let Load::Dense(segment) = &self.load else { return None };
        Some(segment.lease(self.bucket.members[position].range.clone()))
    }

    /// Queues what a device can do for it without hearing from the other ranks. It must be the trainer's thread.
    pub fn launch(&mut self, context: &Context) -> collectives::Result<()> {
        let Load::Device(load) = &mut self.load else { return Ok(()) };
        if self.bucket.is_queued_on_device() && !load.is_launched() {
            self.timing.bytes_sent = load.launch(&self.bucket, &call_name(&self.bucket, context), context)?;
            let now_us = context.now_us();
            (self.timing.start_us, self.timing.met_us, self.timing.end_us) = (now_us, now_us, now_us);
        }
        Ok(())
    }

    /// The results of a launched bucket, once it is known which parameters any rank used, and the ranks' weights.
    pub fn settle(
        self,
        is_used: impl Fn(usize) -> bool,
        shares: Shares,
        context: &Context,
    ) -> collectives::Result<Outcome> {
        let Load::Device(load) = self.load else { return Err(not_launched()) };
        let members: Vec<_> = self.bucket.members.iter().filter(|member| is_used(member.parameter)).collect();
        let (results, marks) = load.results(members.iter().copied(), shares, context.unit_weight)?;
        let reduced = members.iter().map(|member| member.parameter).zip(results).collect();
        Ok(Outcome { timing: self.timing, marks: Some(marks), segment: None, reduced })
    }

    /// The collective, with an exchange of its own. For a bucket on a device it must be the trainer's thread.
    pub fn reduce(mut self, channel: &mut Channel, context: &Context) -> collectives::Result<Outcome> {
        self.launch(context).map_err(|error| channel.fail(error))?;
        let Self { bucket, load, statuses, mut timing, .. } = self;
        let sent_before = channel.bytes_sent();
        timing.start_us = context.now_us();
        let came = SystemTime::now();
        let name = call_name(&bucket, context);
        let statuses = statuses.into_iter().map(|status| status.unwrap_or(Status::Withheld)).collect();
        let (call, note) =
            (Call::named(&name), Note { statuses, weight: context.weight, loss_scale: context.loss_scale, came });
        let watch_for_overflow = |member: &Member, values: &[u8]| {
            if (context.checks_results || context.custom.is_some()) && !all_finite(bucket.dtype, values) {
                context.custom.iter().for_each(|custom| custom.note_overflow());
                context.findings.lock().results.push(member.parameter);
            }
        };

        let mut marks = None;
        let (usage, segment, results): (_, _, Vec<Reduced>) = match load {
            Load::Dense(mut segment) => {
                let usage = Dense { channel, call, bucket: &bucket, segment: &mut segment }.reduce(note, context)?;
                usage
                    .members(&bucket)
                    .for_each(|member| watch_for_overflow(member, &segment.bytes()[member.range.clone()]));
                let leases =
                    usage.members(&bucket).map(|member| Reduced::Dense(segment.lease(member.range.clone()))).collect();
                (usage, Some(segment), leases)
            }
            Load::Sparse(mut tables) => {
                let usage = Usage::agreed(&channel.gather_messages(call, &note)?);
                if !usage.shares.are_equal {
                    tables.iter_mut().for_each(|table| table.scale(bucket.dtype, usage.shares.factor(note.weight)));
                }
                let wanted: Vec<_> = usage.positions.iter().map(|&position| &tables[position]).collect();
                let results = crate::sparse::all_reduce_on_cpu(
                    channel,
                    call,
                    bucket.recipe.total.over(usage.shares.ranks),
                    bucket.recipe.sparse,
                    &wanted,
                )?;
                usage
                    .members(&bucket)
                    .zip(&results)
                    .for_each(|(member, result)| watch_for_overflow(member, &result.values));
                timing.rows = Some(results.iter().map(|result| result.count as u64).sum());
                timing.strategy = results.first().map(|result| result.strategy);
                (usage, None, results.into_iter().map(Reduced::Sparse).collect())
            }
            Load::Device(load) => {
                let (usage, results, events) = load.reduce((channel, call), (&bucket, &note), context, &mut timing)?;
                marks = Some(events);
                (usage, None, results)
            }
        };
        let reduced = usage.members(&bucket).map(|member| member.parameter).zip(results).collect();
        timing.met_us = context.us_at(usage.agreed_at);
        // A rank that is short of cores notices late, which is no fault of the others'.
        if let (1, Ok(waited)) = (channel.hosts(), usage.last_came.duration_since(came)) {
            timing.met_us = timing.met_us.min(timing.start_us.saturating_add(waited.as_micros() as u64));
        }
        timing.end_us = context.now_us();
        timing.bytes_sent += channel.bytes_sent() - sent_before;
        Ok(Outcome { timing, marks, segment, reduced })
    }
}

fn call_name(bucket: &Bucket, context: &Context) -> String {
    format!("step {}, {}, reduction", context.step, bucket.label)
}
