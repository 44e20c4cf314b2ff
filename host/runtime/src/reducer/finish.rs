//! From the end of backward to the results: the close, the tail, and what follows for the plan.

use std::collections::HashSet;
use std::ops::RangeInclusive;
use std::sync::Arc;

use bucketline_collectives::{Call, Channel};
use bucketline_cuda::StreamId;

use super::devices::Surplus;
use super::{Reducer, StepOptions};
use crate::custom::CustomReport;
use crate::planning::{Arrival, Planner};
use crate::stepping::{Closed, Context, Marks, Report, Shares, Tail, verdict};
use crate::timekeeper::StepMarks;
use crate::{
    Error, Event, Fallback, FaultRecord, Forecast, Gradients, Hook, NonFinite, RankTiming, Reduced, Result, StepRecord,
};

/// With the greatest weight outside this range of the unit, f16 was not scaled in full, or has lost its small values.
const F16_WEIGHTS: RangeInclusive<f64> = 1.0 / 32.0..=1.0;
/// The next step's unit is this many times the greatest weight.
const HEADROOM: f64 = 4.0;

/// A step after its close.
struct Ending {
    context: Context,
    arrivals: Vec<Option<Arrival>>,
    plan_version: u64,
    timings: Vec<RankTiming>,
    /// For each of this rank's bucket timings.
    marks: Vec<Option<Marks>>,
    /// Parameters still to be reduced, in order.
    strays: Vec<usize>,
    /// Those of them that only need what the other ranks hold, since some rank has dropped its copy.
    dropped: Vec<usize>,
    shares: Shares,
    /// Of the custom guest.
    fault: Option<FaultRecord>,
    reduced: Vec<(usize, Reduced)>,
}

fn tell_guest_if_joined(context: &Context, gradients: &dyn Gradients) {
    context.custom.iter().filter(|_| gradients.has_joined()).for_each(|custom| custom.note_joined());
}

impl Reducer {
    /// Ends the step, and returns the reduced gradient of each parameter that some rank has a new one for. With a
    /// `hook`, that does the reducing instead, the plan only ever grows, and nothing is returned. `streams` has
    /// the trainer's current one for each device.
    pub fn finish(
        &mut self,
        gradients: &mut dyn Gradients,
        hook: Option<&mut dyn Hook>,
        streams: &[StreamId],
    ) -> Result<Vec<(usize, Reduced)>> {
        let confirm = |reducer: &Self| {
            let name = format!("step {}, confirmation", reducer.next_step - 1);
            let confirmed = reducer.gpus().iter().try_for_each(|gpu| gpu.confirm(&name));
            confirmed.or_else(|error| reducer.queue.run(|channel| Err(channel.fail(error))))
        };
        let results = self.end_step(gradients, hook, streams).and_then(|results| Ok(confirm(self).map(|()| results)?));
        let held_back = self.devices.hold_back(streams.iter().copied());
        results.and_then(|results| held_back.map(|()| results))
    }

    fn end_step(
        &mut self,
        gradients: &mut dyn Gradients,
        hook: Option<&mut dyn Hook>,
        streams: &[StreamId],
    ) -> Result<Vec<(usize, Reduced)>> {
        let mut step = self.step.take().ok_or_else(|| Error::Misuse("no step has begun".into()))?;
        let (mut context, backward_us, arrivals) = (step.context.clone(), step.context.now_us(), step.arrivals());
        tell_guest_if_joined(&context, gradients);
        let mut flush = || -> Result<Vec<_>> {
            let marks =
                self.gpus().iter().zip(streams).map(|(gpu, &stream)| gpu.mark(stream)).collect::<Result<_, _>>()?;
            gradients.read(&step.missing(), false, &mut |index, gradient| {
                step.put(index, &self.planner.known.parameters[index], gradient, self.touched[index]).map(drop)
            })?;
            step.launch_open()?;
            Ok(marks)
        };
        let backward = match flush() {
            Ok(marks) => marks,
            Err(error) => {
                self.step = Some(step);
                return self.abandon().and(Err(error));
            }
        };

        self.planner.tally.add(&arrivals);
        let (in_place, news) = (self.pool.buffers.in_place, self.planner.plan_news(context.step));
        let of_buckets = step.report(&self.touched, &self.planner.known.parameters);
        self.watch_cpu(&context, &arrivals);
        let report = Report {
            in_place,
            news,
            readings: self.timekeeper.take_readings(),
            forwards: Some(self.forwards.take()).filter(|_| !gradients.has_joined()),
            samples: self.replicas.report(context.step),
            nonfinite: self.nonfinite_watch.take().unwrap_or_default(),
            ..of_buckets
        };
        let Closed { outcomes, reports } = self.queue.run(|channel| step.close(channel, report, backward_us))?;
        let completed = self.timekeeper.complete(reports.iter().map(|report| &report.readings[..]));
        completed.into_iter().for_each(|record| self.publish(record));
        if reports.iter().any(|report| report.abandoned) && self.is_repeated(context.step) {
            let Context { weight, loss_scale, .. } = context;
            let (hooked, forecast) = (hook.is_some(), Forecast { gives_way: true, ..Forecast::default() });
            self.begin(StepOptions { weight, hooked, loss_scale, streams, memories: &[], forecast })?;
            return self.end_step(gradients, hook, streams);
        }
        let shares = Shares::of(reports.iter().map(|report| report.weight));
        let mut strays = self.judge(&context, &reports, shares, hook.is_some(), gradients)?;
        context.unit_weight = shares.greatest;
        let (mut reduced, mut marks) = (Vec::new(), Vec::new());
        for (index, outcome) in outcomes.into_iter().enumerate() {
            let outcome = outcome?;
            self.pool.give_back(index, outcome.segment);
            reduced.extend(outcome.reduced);
            marks.push(outcome.marks);
        }
        let mut dropped: Vec<usize> = reports.iter().flat_map(|report| &report.dropped).copied().collect();
        if !dropped.is_empty() {
            let has_result: HashSet<usize> = reduced.iter().map(|(parameter, _)| *parameter).collect();
            dropped.retain(|parameter| !has_result.contains(parameter));
            strays.extend(&dropped);
            strays.sort_unstable();
            strays.dedup();
        }
        let (timings, (custom, news)): (_, (_, Vec<_>)) =
            reports.into_iter().map(|r| (r.timing, (r.custom, r.news))).unzip();
        let (fault, plan_version) = (self.judge_guest(&context, custom), self.planner.version());
        let mut ending =
            Ending { context, arrivals, plan_version, timings, marks, strays, dropped, shares, fault, reduced };

        let is_hooked = hook.is_some();
        let outcome = if !ending.strays.is_empty() || ending.fault.is_some() || is_hooked {
            self.on_the_channel(|reducer, channel| reducer.run_tail(channel, &mut ending, gradients, hook))
        } else {
            Ok(())
        };
        if outcome.is_ok() {
            let Context { step, loss_scale, ref devices, .. } = ending.context;
            let record = StepRecord { step, plan_version: ending.plan_version, loss_scale, ranks: ending.timings };
            if devices.is_empty() || is_hooked {
                self.publish(record);
            } else {
                self.timekeeper
                    .expect(record, StepMarks { step, devices: devices.to_vec(), backward, buckets: ending.marks });
            }
        }
        self.planner.announce();
        // Also after a step that fails on all ranks, since the swap may be what mends that.
        if Planner::has_news(&news) && outcome.as_ref().err().is_none_or(Error::leaves_ranks_in_step) {
            self.on_the_channel(|reducer, channel| reducer.planner.act_on_news(channel, reducer.next_step, &news))?;
            self.adopt_plan();
            self.planner.announce();
        }
        outcome?;
        self.watch_cpu(&ending.context, &ending.arrivals);
        self.watch_devices(&ending.context, &ending.arrivals, streams)?;
        let tables = ending.reduced.iter().filter_map(|(at, result)| match result {
            Reduced::Sparse(table) => Some((*at, table)),
            _ => None,
        });
        self.replicas.prepare(self.next_step, tables, &self.planner.known.parameters);
        self.touched.fill(false);
        self.uncommitted = ending.context.custom;
        Ok(ending.reduced)
    }

    /// Draws from a close's `reports` what all ranks do. Returns the parameters, in order, that are still to be reduced.
    fn judge(
        &mut self,
        context: &Context,
        reports: &[Report],
        shares: Shares,
        is_hooked: bool,
        trainer: &dyn Gradients,
    ) -> Result<Vec<usize>> {
        let parameters = &self.planner.known.parameters;
        let is_out_of_range = shares.ranks > 0 && !F16_WEIGHTS.contains(&(shares.greatest / context.unit_weight));
        let misweighted = self.plan.in_f16_on_devices().take_while(|_| is_out_of_range && !is_hooked).collect();
        let in_place = if is_hooked { &[][..] } else { &self.in_place_buckets };
        let strays = verdict(context.step, reports, parameters, in_place, misweighted);
        if !matches!(strays, Err(Error::Abandoned { .. })) {
            self.overlap.learn(reports.iter().map(|report| &report.order));
            self.forwards.compare(context.step, reports.iter().map(|report| report.forwards));
            let samples = reports.iter().map(|report| &report.samples);
            self.replicas.judge(samples, parameters, || trainer.has_optimizer()).map_err(Error::ReplicasDiffer)?;
            self.nonfinite = NonFinite::of(reports.iter().map(|report| &report.nonfinite[..]), parameters);
            let are_ones = shares.are_equal && shares.greatest == 1.0;
            if shares.ranks > 0 && (!are_ones || self.unit_weight.is_some()) {
                let unit = if are_ones { 1.0 } else { (HEADROOM * shares.greatest).min(f64::MAX) };
                self.unit_weight.replace(unit).is_none().then(|| self.choose_in_place_buckets());
            }
        }
        strays
    }

    fn publish(&self, record: StepRecord) {
        self.monitor().publish(Event::Step(Arc::new(record)));
    }

    /// Goes round once, or twice if the guest fails in the tail itself.
    fn run_tail(
        &mut self,
        channel: &mut Channel,
        ending: &mut Ending,
        gradients: &mut dyn Gradients,
        mut hook: Option<&mut dyn Hook>,
    ) -> Result<()> {
        if self.devices.in_place {
            self.devices.surplus = Surplus::InUse;
        }
        let mut touched = self.touched.clone();
        ending.dropped.iter().for_each(|&parameter| touched[parameter] = true);
        let mut tail = Tail { channel, context: ending.context.clone(), gradients, touched: &touched };
        let mut timing = ending.timings[self.queue.rank()].clone();
        loop {
            if let Some(fault) = ending.fault.take() {
                self.take_guest_out(tail.channel, ending, fault)?;
            }
            let strays = std::mem::take(&mut ending.strays);
            ending.reduced.retain(|(parameter, _)| strays.binary_search(parameter).is_err());
            ending.context.findings.lock().results.retain(|parameter| strays.binary_search(parameter).is_err());
            let used = tail.survey(&strays)?;

            // If no bucket has run yet, the step is timed as if it ran under the plan that it leads to.
            let is_first = self.planner.known.is_provisional();
            let is_whole = is_first || hook.is_some();
            let learnt =
                used.iter().filter(|&&(parameter, layout)| self.planner.known.learn(parameter, layout)).count();
            // A hook's results may depend on its buckets, so it gets those that the policy gives without timings.
            let must_untune = hook.is_some() && self.planner.is_tuned();
            if learnt > 0 || must_untune {
                self.planner.replan(
                    tail.channel,
                    ending.context.step,
                    &ending.arrivals,
                    hook.is_some() && !is_first && !must_untune,
                )?;
                self.adopt_plan();
                if is_whole {
                    self.planner.announce();
                    ending.plan_version = self.planner.version();
                }
            }
            self.follow_guest(&mut ending.context);
            tell_guest_if_joined(&ending.context, tail.gradients);
            tail.context = ending.context.clone();

            let (buckets, marks) = if let Some(hook) = hook.as_deref_mut() {
                self.pool.clear();
                (tail.run_hook(hook, &self.plan, &used, ending.shares)?, Vec::new())
            } else {
                let plan = (&*self.plan, &self.planner.known.parameters[..]);
                tail.reduce_used(&used, plan, (&mut self.pool, &self.queue), &mut ending.reduced)?.into_iter().unzip()
            };
            if is_whole {
                (timing.buckets, ending.marks) = (buckets, marks);
            }
            timing.overflowed |= !ending.context.findings.lock().own.is_empty();
            timing.exposed_us = ending.context.now_us() - timing.backward_us;
            let (name, own) = (
                format!("step {}, end of the tail", ending.context.step),
                (timing.clone(), ending.context.custom_report()),
            );
            let custom;
            (ending.timings, custom) = tail.channel.gather_messages(Call::named(&name), &own)?.into_iter().unzip();
            ending.fault = self.judge_guest(&ending.context, custom);
            if ending.fault.is_none() {
                return Ok(());
            }
        }
    }

    /// Makes strays of all that the guest has reduced in this step, for its recipes' fallback to do again.
    fn take_guest_out(&mut self, channel: &mut Channel, ending: &mut Ending, fault: FaultRecord) -> Result<()> {
        if self.plan.buckets.iter().any(|bucket| bucket.recipe.custom == Some(Fallback::Raise)) {
            self.planner.record_raised(&fault);
            let FaultRecord { step, rank, policy, error } = fault;
            return Err(Error::Policy(format!("step {step}: the policy {policy} failed on rank {rank}: {error}")));
        }
        ending.strays.extend(ending.context.custom.iter().flat_map(|custom| custom.taken()));
        ending.strays.sort_unstable();
        ending.strays.dedup();
        self.planner.take_out(channel, fault)?;
        self.adopt_plan();
        Ok(())
    }

    fn judge_guest(&self, context: &Context, reports: Vec<CustomReport>) -> Option<FaultRecord> {
        context.custom.as_ref()?.verdict(reports, (self.queue.rank() == 0).then_some(&self.planner.journal))
    }
}
