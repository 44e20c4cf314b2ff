//! Reduces strays after the close, straight from the trainer's gradients.

use std::sync::Arc;

use bucketline_collectives::{Backing, Call, Channel, ChannelQueue};
use bucketline_cuda::DeviceCoo;
use bucketline_kernels::{Coo, all_finite};

use super::bucket::{Filling, Outcome};
use super::context::Context;
use super::device::Marks;
use super::pool::Pool;
use super::shares::Shares;
use crate::plan::{Bucket, Plan};
use crate::{BucketTiming, Device, Gradient, Gradients, Hook, HookBucket, Layout, Parameter, Reduced, Result};

pub struct Tail<'a> {
    pub channel: &'a mut Channel,
    pub context: Context,
    pub gradients: &'a mut dyn Gradients,
    /// Marks the parameters with a new gradient on this rank.
    pub touched: &'a [bool],
}

impl Tail<'_> {
    /// Those of `strays` that some rank has a new gradient for, each with its layout: dense if any rank's is.
    pub fn survey(&mut self, strays: &[usize]) -> Result<Vec<(usize, Layout)>> {
        let mut own = Vec::with_capacity(strays.len());
        self.gradients.read(strays, false, &mut |parameter, gradient| {
            own.push(gradient.map(|gradient| (self.touched[parameter], gradient.layout())));
            Ok(())
        })?;
        let all = self.channel.gather_messages(Call::named(&format!("step {}, survey", self.context.step)), &own)?;
        let settle = |(at, &parameter): (usize, &usize)| {
            let held = || all.iter().filter_map(|of_rank| of_rank[at]);
            held().any(|(is_new, _)| is_new).then_some((parameter, held().map(|(_, layout)| layout).max()?))
        };
        Ok(strays.iter().enumerate().filter_map(settle).collect())
    }

    /// Reduces `used`, which is in order and all in `plan`, each by the recipe of its bucket. Returns the timings of
    /// the buckets that were reduced whole.
    pub fn reduce_used(
        &mut self,
        used: &[(usize, Layout)],
        (plan, parameters): (&Plan, &[Parameter]),
        (pool, queue): (&mut Pool, &ChannelQueue),
        reduced: &mut Vec<(usize, Reduced)>,
    ) -> Result<Vec<(BucketTiming, Option<Marks>)>> {
        let mut timings = Vec::new();
        for (index, bucket) in plan.buckets.iter().enumerate() {
            for layout in [Layout::Dense, Layout::Sparse] {
                let mut group = bucket.parameters();
                group.retain(|&parameter| used.binary_search(&(parameter, layout)).is_ok());
                if (group.len(), layout) == (bucket.members.len(), bucket.layout) {
                    let filling = Filling::new(bucket, parameters, &self.context, || pool.take(index, bucket, queue))?;
                    let outcome = self.reduce(filling, parameters)?;
                    pool.give_back(index, outcome.segment);
                    timings.push((outcome.timing, outcome.marks));
                    reduced.extend(outcome.reduced);
                } else if !group.is_empty() {
                    let recipe = if layout == bucket.layout { bucket.recipe } else { bucket.recipe.lossless() };
                    let part = Arc::new(Bucket::new("tail", &group, layout, recipe, parameters));
                    let filling =
                        Filling::new(&part, parameters, &self.context, || queue.allocate(part.bytes, Backing::AtOnce))?;
                    reduced.extend(self.reduce(filling, parameters)?.reduced);
                }
            }
        }
        Ok(timings)
    }

    fn reduce(&mut self, mut filling: Filling, parameters: &[Parameter]) -> Result<Outcome> {
        let (members, densify) = (filling.bucket.parameters(), filling.bucket.layout == Layout::Dense);
        let mut positions = 0..;
        self.gradients.read(&members, densify, &mut |index, gradient| {
            let position = positions.next().unwrap_or_default();
            filling.put(position, &parameters[index], gradient, self.touched[index], &self.context).map(drop)
        })?;
        Ok(filling.reduce(self.channel, &self.context)?)
    }

    /// Looks for values that are not finite, as filling the buckets would.
    fn check_gradients(&mut self, used: &[(usize, Layout)], plan: &Plan) -> Result<()> {
        let Context { devices, findings, .. } = &self.context;
        for bucket in &plan.buckets {
            let (mut members, mut on_device) = (bucket.parameters(), Vec::new());
            members.retain(|&parameter| used.binary_search_by_key(&parameter, |&(used, _)| used).is_ok());
            self.gradients.read(&members, false, &mut |parameter, gradient| {
                match gradient {
                    Some(Gradient::Dense(values) | Gradient::Sparse(Coo { values, .. })) => {
                        findings.lock().own.extend((!all_finite(bucket.dtype, values)).then_some(parameter));
                    }
                    Some(Gradient::DeviceDense(values))
                    | Some(Gradient::DeviceSparse(DeviceCoo { parts: Some((_, values)), .. })) => {
                        on_device.push((values.clone(), parameter));
                    }
                    _ => {}
                }
                Ok(())
            })?;
            if let Device::Cuda(number) = bucket.device {
                devices[number].gpu.watch_for_overflow(bucket.dtype, &on_device, &devices[number].overflows)?;
            }
        }
        Ok(())
    }

    /// Gives every bucket of `plan` to `hook`, a sparse one table by table. `used` is in order.
    pub fn run_hook(
        &mut self,
        hook: &mut dyn Hook,
        plan: &Plan,
        used: &[(usize, Layout)],
        shares: Shares,
    ) -> Result<Vec<BucketTiming>> {
        self.check_gradients(used, plan)?;
        let share = if self.context.weight > 0.0 { shares.factor(self.context.weight) } else { 0.0 };
        let factor = share * self.channel.size() as f64 / shares.ranks.max(1) as f64;
        let is_used = |parameter| used.binary_search_by_key(&parameter, |&(used, _)| used).is_ok();
        let (ready_us, mut index) = (self.context.now_us(), 0);
        let mut timings = Vec::new();
        for (number, bucket) in plan.buckets.iter().enumerate() {
            let start_us = self.context.now_us();
            let members: Vec<_> = bucket.parameters().into_iter().map(|at| (at, is_used(at))).collect();
            let mut parts = members.chunks(if bucket.layout == Layout::Dense { members.len() } else { 1 }).peekable();
            while let Some(members) = parts.next() {
                let is_last = number + 1 == plan.buckets.len() && parts.peek().is_none();
                hook.reduce(HookBucket { index, is_last, layout: bucket.layout, members, factor })?;
                index += 1;
            }
            let (first_us, met_us, end_us) = (ready_us, start_us, self.context.now_us());
            timings.push(BucketTiming { first_us, ready_us, start_us, met_us, end_us, ..BucketTiming::default() });
        }
        Ok(timings)
    }
}
