//! One rank's step, from the start of backward to the close.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bucketline_collectives::{self as collectives, Call, Channel, Lane, Lease, Pending};

use super::bucket::{Filling, Outcome};
use super::close::Report;
use super::context::Context;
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
    plan: Arc<Plan>,
    progress: Vec<Progress>,
    arrivals: u32,
    last_arrival_us: u64,
    /// The longest time without an arrival, and the parameter that ended it.
    longest_gap: Option<(u64, usize)>,
    /// The plan's first buckets; the rest are `open`.
    launched: Vec<Pending<Outcome>>,
    open: VecDeque<Filling>,
    /// Whether the last bucket waits for the end of backward.
    holds_last: bool,
}

/// A step after its close.
pub struct Closed {
    pub outcomes: Vec<collectives::Result<Outcome>>,
    pub reports: Vec<Report>,
}

impl Step {
    pub fn new(context: Context, plan: Arc<Plan>, open: VecDeque<Filling>, parameters: usize, may_hold: bool) -> Self {
        Self {
            context,
            holds_last: may_hold && plan.can_hold_last(),
            plan,
            progress: vec![Progress::default(); parameters],
            arrivals: 0,
            last_arrival_us: 0,
            longest_gap: None,
            launched: Vec::new(),
            open,
        }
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
        let Some(open) = bucket.checked_sub(self.launched.len()) else {
            // A stray was withheld from its bucket, so like a copied one it is not overwritten in place.
            let is_intact = progress.fate == Fate::Stray || self.plan.is_copied(index);
            progress.fate = if is_intact { Fate::Stray } else { Fate::ArrivedAgain };
            return Ok(false);
        };
        let fits = self.open[open].put(position, parameter, gradient, is_new, self.context.now_us())?;
        progress.fate = if fits { Fate::InItsBucket } else { Fate::Stray };
        Ok(fits)
    }

    /// The place of `parameter` in a dense bucket that is still open, if it may be reduced there in place.
    pub fn lease(&self, parameter: usize) -> Option<Lease> {
        let (bucket, position) = self.plan.place_of(parameter).filter(|_| !self.plan.is_copied(parameter))?;
        self.open.get(bucket.checked_sub(self.launched.len())?)?.lease(position)
    }

    /// Whether the bucket of `parameter` is reduced only once backward has ended well on every rank. Nothing is then
    /// redone from the gradient, so that need not be kept apart from the bucket.
    pub fn holds(&self, parameter: usize) -> bool {
        self.holds_last
            && self.plan.place_of(parameter).is_some_and(|(bucket, _)| bucket + 1 == self.plan.buckets.len())
    }

    pub fn has_bucket_due(&self) -> bool {
        self.open.len() > usize::from(self.holds_last)
            && self.open.front().is_some_and(|filling| filling.is_due(&self.context))
    }

    /// Hands the buckets that are due to their device and to the progress thread, in the plan's order.
    pub fn launch_due(&mut self, lane: &Lane) -> Result<()> {
        while self.has_bucket_due() {
            // One that fails here stays open, since the other ranks still expect it.
            self.open[0].launch(&self.context)?;
            let Some(filling) = self.open.pop_front() else { break };
            let context = self.context.clone();
            self.launched
                .push(lane.submit(move |channel| in_step(channel, |channel| filling.reduce(channel, &context)))?);
        }
        Ok(())
    }

    /// Waits until no launched bucket is being read or written any more.
    pub fn await_launched(&self) -> Result<()> {
        Ok(self.launched.last().map_or(Ok(true), |last| last.wait(Duration::MAX)).map(drop)?)
    }

    /// Withholds all that is in the open buckets, so that no rank's memory is written for them. The other ranks'
    /// devices sum theirs regardless, so those are launched here too.
    pub fn withhold(&mut self) -> collectives::Result<()> {
        self.open.iter_mut().for_each(Filling::withhold);
        self.launch_open()
    }

    /// Hands the open buckets to their devices, which then need not wait for what the hosts say in between.
    pub fn launch_open(&mut self) -> collectives::Result<()> {
        self.open.iter_mut().try_for_each(|filling| filling.launch(&self.context))
    }

    /// The parameters that the open buckets still lack.
    pub fn missing(&self) -> Vec<usize> {
        self.open.iter().flat_map(Filling::missing).collect()
    }

    /// This rank's report, short of its buckets' timings. `touched` marks the parameters with a new gradient.
    pub fn report(&self, touched: &[bool], parameters: &[Parameter]) -> Report {
        let longest_gap = self.longest_gap.map(|(us, at)| Gap { parameter: parameters[at].name.clone(), us });
        let all = || 0..self.progress.len();
        let unplanned = |at: usize| touched[at] && self.plan.place_of(at).is_none();
        Report {
            strays: all().filter(|&at| self.progress[at].fate == Fate::Stray || unplanned(at)).collect(),
            again: all().filter(|&at| self.progress[at].fate == Fate::ArrivedAgain).collect(),
            timing: RankTiming { interval_us: self.context.interval_us, longest_gap, ..RankTiming::default() },
            ..Report::default()
        }
    }

    /// Reduces the open buckets and exchanges reports. It must run on the lane, which puts it after the launched ones.
    pub fn close(self, channel: &mut Channel, mut report: Report, backward_us: u64) -> collectives::Result<Closed> {
        let context = self.context;
        let mut outcomes: Vec<_> = self.launched.iter().map(Pending::take).collect();
        for mut filling in self.open {
            // A step that fails leaves the gradients local, also those that lie in a held bucket.
            if filling.bucket.device == Device::Cpu && outcomes.iter().any(Result::is_err) {
                filling.withhold();
            }
            outcomes.push(in_step(channel, |channel| filling.reduce(channel, &context)));
        }
        let buckets = outcomes.iter().flatten().map(|outcome| outcome.timing).collect();
        report.timing = RankTiming {
            rank: channel.rank(),
            backward_us,
            exposed_us: context.now_us() - backward_us,
            buckets,
            ..report.timing
        };
        report.custom = context.custom_report();
        let name = format!("step {}, close", context.step);
        match in_step(channel, |channel| channel.gather_messages(Call::named(&name), &report)) {
            Ok(reports) => Ok(Closed { outcomes, reports }),
            // The first failure is the cause; those after it only say that there was one.
            Err(error) => Err(outcomes.into_iter().find_map(Result::err).unwrap_or(error)),
        }
    }
}

/// Runs a collective of a reducer. Ranks that disagree there cannot find each other again, so that ends the channel.
pub fn in_step<T>(
    channel: &mut Channel,
    collective: impl FnOnce(&mut Channel) -> collectives::Result<T>,
) -> collectives::Result<T> {
    collective(channel).map_err(|error| match error {
        collectives::Error::Mismatch(_) => channel.fail(error),
        other => other,
    })
}
