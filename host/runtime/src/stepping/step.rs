//! One rank's step, from the start of backward to the close.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bucketline_collectives::{self as collectives, Call, Channel, ChannelQueue, Lease, Pending};

use super::bucket::{Filling, Outcome};
use super::close::{Report, is_used_anywhere};
use super::context::Context;
use super::in_step::in_step;
use super::overlap::StepOverlap;
use super::shares::Shares;
use crate::plan::Plan;
use crate::planning::Arrival;
use crate::{Device, Gap, Gradient, Parameter, RankTiming, Result};

#[derive(Clone, Copy, Default, PartialEq)]
enum Fate {
    #[default]
    InItsBucket,
    Stray,
    ArrivedAgain,
}

#[derive(Clone, Copy, Default)]
struct Progress {
    times: u32,
    arrival: Option<Arrival>,
    fate: Fate,
}

pub struct Step {
    pub context: Context,
    pub overlap: StepOverlap,
    plan: Arc<Plan>,
    progress: Vec<Progress>,
    arrivals: u32,
    last_arrival_us: u64,
    /// The longest time without an arrival, and the parameter that ended it.
    longest_gap: Option<(u64, usize)>,
    /// The plan's buckets, less those that the progress thread has.
    buckets: Vec<Option<Filling>>,
    on_thread: Vec<(usize, Pending<Outcome>)>,
    /// The buckets that are still to be launched during backward, in order; none until those are known.
    queue: Option<VecDeque<usize>>,
    /// Whether the last bucket waits for the end of backward.
    holds_last: bool,
}

/// A step after its close.
pub struct Closed {
    /// For each of the plan's buckets.
    pub outcomes: Vec<collectives::Result<Outcome>>,
    pub reports: Vec<Report>,
}

impl Step {
    pub fn new(
        context: Context,
        overlap: StepOverlap,
        plan: Arc<Plan>,
        buckets: Vec<Filling>,
        parameters: usize,
        may_hold: bool,
    ) -> Self {
        let mut step = Self {
            context,
            overlap,
            holds_last: may_hold && plan.can_hold_last(),
            plan,
            progress: vec![Progress::default(); parameters],
            arrivals: 0,
            last_arrival_us: 0,
            longest_gap: None,
            buckets: buckets.into_iter().map(Some).collect(),
            on_thread: Vec::new(),
            queue: None,
        };
        step.queue = (!step.overlap.is_undecided()).then(|| step.early_buckets());
        step
    }

    fn early_buckets(&self) -> VecDeque<usize> {
        let is_early = |&index: &usize| {
            let bucket = &self.plan.buckets[index];
            bucket.device == Device::Cpu || bucket.is_queued_on_device() && self.overlap.is_early(bucket)
        };
        (0..self.buckets.len() - usize::from(self.holds_last)).filter(is_early).collect()
    }

    /// The queue, for which the other ranks may have to be heard.
    fn queue(&mut self) -> collectives::Result<&mut VecDeque<usize>> {
        let queue = match self.queue.take() {
            Some(queue) => queue,
            None => self.overlap.await_offers().map(|()| self.early_buckets())?,
        };
        Ok(self.queue.insert(queue))
    }

    /// Counts an arrival of `parameter`'s gradient, and returns how many there have been.
    pub fn count(&mut self, parameter: usize) -> u32 {
        let (progress, time_us) = (&mut self.progress[parameter], self.context.now_us());
        progress.arrival = Some(Arrival { position: self.arrivals, time_us });
        self.longest_gap = self.longest_gap.max(Some((time_us - self.last_arrival_us, parameter)));
        self.last_arrival_us = time_us;
        progress.times += 1;
        self.arrivals += 1;
        progress.times
    }

    pub fn arrivals(&self) -> Vec<Option<Arrival>> {
        self.progress.iter().map(|progress| progress.arrival).collect()
    }

    /// Copies a gradient into its bucket, or else marks it for the tail. Says whether it went in.
    pub fn put(
        &mut self,
        index: usize,
        parameter: &Parameter,
        gradient: Option<Gradient<'_>>,
        is_new: bool,
    ) -> Result<bool> {
        let Some((bucket, position)) = self.plan.place_of(index) else { return Ok(false) };
        let progress = &mut self.progress[index];
        let Some(open) = self.buckets[bucket].as_mut().filter(|filling| !filling.is_launched()) else {
            // A stray was withheld from its bucket, so like a copied one it is not overwritten in place.
            let is_intact = progress.fate == Fate::Stray || self.plan.is_copied(index);
            progress.fate = if is_intact { Fate::Stray } else { Fate::ArrivedAgain };
            return Ok(false);
        };
        let fits = open.put(position, parameter, gradient, is_new, &self.context)?;
        progress.fate = if fits { Fate::InItsBucket } else { Fate::Stray };
        Ok(fits)
    }

    /// The place of `parameter` in a dense bucket that is still open, if it may be reduced there in place.
    pub fn lease(&self, parameter: usize) -> Option<Lease> {
        let (bucket, position) = self.plan.place_of(parameter).filter(|_| !self.plan.is_copied(parameter))?;
        self.buckets[bucket].as_ref()?.lease(position)
    }

    /// Whether the bucket of `parameter` is reduced only once backward has ended well on every rank. Nothing is then
    /// redone from the gradient, so that need not be kept apart from the bucket.
    pub fn holds(&self, parameter: usize) -> bool {
        self.holds_last
            && self.plan.place_of(parameter).is_some_and(|(bucket, _)| bucket + 1 == self.plan.buckets.len())
    }

    pub fn has_bucket_due(&self) -> bool {
        let is_full = |&index: &usize| self.buckets[index].as_ref().is_some_and(Filling::is_full);
        self.queue.as_ref().is_none_or(|queue| queue.front().is_some_and(is_full))
    }

    /// Hands the buckets that are due to their device or to the progress thread. Returns the parameters whose new
    /// gradients have been packed on a device.
    pub fn launch_due(&mut self, queue: &ChannelQueue) -> Result<Vec<usize>> {
        let mut packed = Vec::new();
        while let Some(index) = self.queue()?.front().copied().filter(|_| self.has_bucket_due()) {
            if let Some(filling) = self.buckets[index].take_if(|filling| filling.bucket.device == Device::Cpu) {
                let context = self.context.clone();
                let reduce = move |channel: &mut Channel| in_step(channel, |channel| filling.reduce(channel, &context));
                self.on_thread.push((index, queue.submit(reduce)?));
            } else if let Some(filling) = &mut self.buckets[index] {
                filling.launch(&self.context)?;
                packed.extend(filling.members_that_are_used(true));
            }
            self.queue()?.pop_front();
        }
        Ok(packed)
    }

    /// Waits until no other thread or rank can write into a launched bucket on the CPU.
    pub fn await_launched(&self) -> Result<()> {
        Ok(self.on_thread.last().map_or(Ok(true), |(_, last)| last.wait(Duration::MAX)).map(drop)?)
    }

    /// Withholds all that is in the open buckets, so that no rank's memory is written for them. The other ranks'
    /// devices sum theirs regardless, so those are launched here too.
    pub fn withhold(&mut self) -> collectives::Result<()> {
        self.buckets.iter_mut().flatten().for_each(Filling::withhold);
        self.launch_open()
    }

    /// Hands the open buckets to their devices: first those that other ranks may have launched already.
    pub fn launch_open(&mut self) -> collectives::Result<()> {
        for index in self.queue()?.clone().into_iter().chain(0..self.buckets.len()) {
            self.buckets[index].iter_mut().try_for_each(|filling| filling.launch(&self.context))?;
        }
        Ok(())
    }

    /// The parameters that the open buckets still lack.
    pub fn missing(&self) -> Vec<usize> {
        self.buckets.iter().flatten().flat_map(Filling::missing).collect()
    }

    /// This rank's report, short of its buckets' timings. `touched` marks the parameters with a new gradient.
    pub fn report(&self, touched: &[bool], parameters: &[Parameter]) -> Report {
        let longest_gap = self.longest_gap.map(|(us, at)| Gap { parameter: parameters[at].name.clone(), us });
        let overflowed = !self.context.findings.lock().own.is_empty();
        let all = || 0..self.progress.len();
        let unplanned = |at: usize| touched[at] && self.plan.place_of(at).is_none();
        let queued = self.buckets.iter().flatten().filter(|filling| filling.is_launched());
        let mut unused: Vec<usize> = queued.flat_map(|filling| filling.members_that_are_used(false)).collect();
        unused.sort_unstable();
        Report {
            strays: all().filter(|&at| self.progress[at].fate == Fate::Stray || unplanned(at)).collect(),
            again: all().filter(|&at| self.progress[at].fate == Fate::ArrivedAgain).collect(),
            unused,
            weight: self.context.weight,
            dropped: all().filter(|&at| self.context.weight == 0.0 && touched[at]).collect(),
            timing: RankTiming {
                interval_us: self.context.interval_us,
                longest_gap,
                overflowed,
                ..RankTiming::default()
            },
            ..Report::default()
        }
    }

    /// Reduces the open buckets and exchanges reports. It must run on the queue, which puts it after the launched ones.
    pub fn close(mut self, channel: &mut Channel, mut report: Report, backward_us: u64) -> collectives::Result<Closed> {
        let context = self.context;
        let mut outcomes: Vec<_> = self.on_thread.iter().map(|(index, pending)| (*index, pending.take())).collect();
        let here = self.buckets.into_iter().enumerate().filter_map(|(index, filling)| Some((index, filling?)));
        let (queued, mut open): (Vec<_>, Vec<_>) = here.partition(|(_, filling)| filling.is_launched());
        // Other ranks may have launched all of their CPU's buckets during backward.
        open.sort_by_key(|(_, filling)| filling.bucket.device != Device::Cpu);
        for (index, mut filling) in open {
            // A step that fails leaves the gradients local, also those that lie in a held bucket.
            if filling.bucket.device == Device::Cpu && outcomes.iter().any(|(_, outcome)| outcome.is_err()) {
                filling.withhold();
            }
            outcomes.push((index, in_step(channel, |channel| filling.reduce(channel, &context))));
        }
        let reduced = outcomes.iter().filter_map(|(index, outcome)| Some((*index, outcome.as_ref().ok()?.timing)));
        let timings = reduced.chain(queued.iter().map(|(index, filling)| (*index, filling.timing)));
        report.timing = RankTiming {
            rank: channel.rank(),
            backward_us,
            exposed_us: context.now_us() - backward_us,
            buckets: in_plan_order(timings.collect()),
            ..report.timing
        };
        report.custom = context.custom_report();
        self.overlap.await_offers()?;
        report.order = self.overlap.report();
        let name = format!("step {}, close", context.step);
        let reports = match in_step(channel, |channel| channel.gather_messages(Call::named(&name), &report)) {
            Ok(reports) => reports,
            // The first failure is the cause; those after it only say that there was one.
            Err(error) => return Err(outcomes.into_iter().find_map(|(_, outcome)| outcome.err()).unwrap_or(error)),
        };
        let shares = Shares::of(reports.iter().map(|report| report.weight));
        let is_used = |parameter| is_used_anywhere(&reports, parameter);
        outcomes.extend(queued.into_iter().map(|(index, filling)| (index, filling.settle(is_used, shares, &context))));
        Ok(Closed { outcomes: in_plan_order(outcomes), reports })
    }
}

fn in_plan_order<T>(mut numbered: Vec<(usize, T)>) -> Vec<T> {
    numbered.sort_by_key(|(index, _)| *index);
    numbered.into_iter().map(|(_, each)| each).collect()
}
