//! Carries out the actions of a step's machine, and turns their outcomes into its events.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use bucketline_collectives::{self as collectives, Channel, ChannelQueue, Pending};
use bucketline_core::checks::{NonFinite, NonFiniteGradient, Samples};
use bucketline_core::plan::Plan;
use bucketline_core::{
    Action, Event, GuestFault, Misuse, Offer, OpenBucket, Report, Role, StepMachine, StepOptions, StepRecord,
};
use bucketline_kernels::Buffer;
use bucketline_telemetry::{Event as MonitorEvent, unix_us};
use serde::{Deserialize, Serialize};

use crate::backend::{Backends, Purpose};
use crate::between_steps::BetweenSteps;
use crate::bucket::FilledBucket;
use crate::checks::{NonFiniteWatch, Sampler};
use crate::context::Context;
use crate::custom::CustomReport;
use crate::exchange::{fail, fail_later, gather};
use crate::planning::Planner;
use crate::step::Step;
use crate::timings::Timings;
use crate::{Error, Gradient, Reduced, Result, Trainer, policy_state};

/// How long the other ranks wait for a rank whose backward has raised to skip its batch. It may be waiting for them in
/// a call that cannot be seen from here.
const TIME_TO_SKIP: Duration = Duration::from_secs(2);

/// What a rank sends with its report.
#[derive(Default, Serialize, Deserialize)]
struct Findings {
    samples: Samples,
    nonfinite: Vec<NonFiniteGradient>,
    custom: CustomReport,
    /// The parameters for which it has undelivered gradient.
    undelivered: Vec<usize>,
    loss_scale: Option<f32>,
}

/// The vote on a step that this rank has abandoned.
struct Vote {
    /// Dropping it says that the rank does not skip.
    skip: Sender<()>,
    goes_on: Pending<bool>,
}

pub struct Executor {
    pub queue: Arc<ChannelQueue>,
    pub backends: Backends,
    pub planner: Planner,
    pub sampler: Sampler,
    /// The steps that have been found to have gradients that are not finite.
    pub nonfinite: Vec<NonFinite>,
    pub step: Option<Step>,
    /// The parameters whose new gradients a device has been given.
    pub packed: Vec<usize>,
    /// What an earlier policy had not delivered, for the trainer to add to the last step's results.
    pub additions: Vec<(usize, Buffer)>,
    pub plan: Arc<Plan>,
    pub between_steps: BetweenSteps,
    in_place: bool,
    acts_on_nonfinite: bool,
    timings: Timings,
    watch: NonFiniteWatch,
    last_started: Option<Instant>,
    forecasts: Option<Pending<Vec<Offer>>>,
    /// Each rank's, from the close.
    findings: Vec<Findings>,
    vote: Option<Vote>,
}

/// Whether all ranks will make the step again.
fn vote(channel: &mut Channel, context: &Context, is_willing: bool) -> collectives::Result<bool> {
    Ok(!gather(channel, &context.name("after a backward that raised"), &is_willing)?.contains(&false))
}

fn running(step: &mut Option<Step>) -> Result<&mut Step> {
    Ok(step.as_mut().ok_or(Misuse::NoStep)?)
}

impl Executor {
    pub fn new(
        queue: Arc<ChannelQueue>,
        backends: Backends,
        planner: Planner,
        in_place: bool,
        acts_on_nonfinite: bool,
    ) -> Self {
        let (sampler, nonfinite, step, packed, additions, plan) = Default::default();
        let (timings, watch, last_started, forecasts, findings, vote) = Default::default();
        Self {
            queue,
            backends,
            planner,
            sampler,
            nonfinite,
            step,
            packed,
            additions,
            plan,
            between_steps: BetweenSteps::default(),
            in_place,
            acts_on_nonfinite,
            timings,
            watch,
            last_started,
            forecasts,
            findings,
            vote,
        }
    }

    /// Carries out all that `machine` asks for, and returns the first error.
    pub fn run(&mut self, machine: &mut StepMachine, trainer: &mut dyn Trainer) -> Result<()> {
        let mut first_error = None;
        while let Some(action) = machine.next_action() {
            let outcome = match self.carry_out(action, machine, trainer, first_error.as_ref()) {
                Ok(None) => Ok(()),
                Ok(Some(event)) => machine.handle(event).map_err(Error::from),
                Err(error) => {
                    _ = machine.handle(Event::Failed { on_all_ranks: error.is_on_all_ranks() });
                    Err(error)
                }
            };
            first_error = first_error.or(outcome.err());
        }
        first_error.map_or(Ok(()), Err)
    }

    fn carry_out(
        &mut self,
        action: Action,
        machine: &mut StepMachine,
        trainer: &mut dyn Trainer,
        failure: Option<&Error>,
    ) -> Result<Option<Event>> {
        let queue = &*self.queue;
        match action {
            Action::Open { step, options, plan } => {
                return self.open(step, options, &plan, machine, trainer).map(|()| Some(Event::Done));
            }
            Action::OfferForecast(own) => {
                let name = running(&mut self.step)?.context.name("start of backward");
                self.forecasts = Some(queue.submit(move |channel| gather(channel, &name, &own))?);
            }
            Action::AwaitForecasts => {
                let offers = self.forecasts.take().map_or(Err(collectives::Error::Closed), |pending| pending.take());
                machine.handle(Event::Forecasts(offers.clone().unwrap_or_default()))?;
                // Without them the order of this rank's launches is unknown.
                offers.inspect_err(|error| fail_later(queue, error))?;
            }
            Action::Read(parameters) => self.read(&parameters, machine, trainer)?,
            Action::Flush(parameters) => {
                self.launch_ahead(machine)?;
                let step = running(&mut self.step)?;
                step.end_backward(&machine.known().parameters);
                for backend in &mut self.backends.0 {
                    // A hook's collectives are timed by the host.
                    step.timing
                        .step_times
                        .extend(backend.end_backward(trainer)?.filter(|_| !step.context.options.is_hooked));
                }
                return self.read(&parameters, machine, trainer).map(|()| Some(Event::Done));
            }
            Action::Launch(open) => running(&mut self.step)?.launch(open, queue)?,
            Action::LaunchAhead(open, sum) => {
                running(&mut self.step)?.due_ahead.push_back((open, sum));
                self.launch_ahead(machine)?;
            }
            Action::StartHook(bucket) => {
                // The other ranks may be in a collective that this one has not made.
                let give_up = |error: &Error| drop(fail(queue, collectives::Error::System(error.to_string())));
                running(&mut self.step)?.start_hook(&bucket, trainer).inspect_err(give_up)?;
            }
            Action::DropHooks if running(&mut self.step)?.hook_has_failed => {}
            Action::DropHooks => trainer.drop_hooks()?,
            Action::Withdraw => {
                let withdrawn = running(&mut self.step)?.withdraw(self.in_place);
                withdrawn.and(self.launch_ahead(machine))?;
            }
            Action::Close { open, report } => return self.close(open, report, machine).map(Some),
            Action::Abandon { open, report, may_skip } => self.abandon(open, report, may_skip)?,
            Action::Skip => {
                let Vote { skip, goes_on } = self.vote.take().ok_or(Misuse::NoStep)?;
                let _too_late = skip.send(());
                return Ok(Some(Event::Voted(goes_on.take()?)));
            }
            Action::DeclineToSkip => self.vote = None,
            Action::Vote { is_willing } => {
                let context = self.step.take().ok_or(Misuse::NoStep)?.context;
                // If the rank has exited since, that it raised is still the cause.
                return Ok(Some(Event::Voted(
                    queue.run(|channel| vote(channel, &context, is_willing)).unwrap_or(false),
                )));
            }
            Action::Settle(ahead) => {
                let custom = self.judge_findings(machine, trainer)?;
                let step = running(&mut self.step)?;
                step.settle(ahead)?;
                let reduced = step.reduced.iter().map(|(parameter, _)| *parameter).collect();
                return Ok(Some(Event::Settled { reduced, fault: self.judge_guest(custom) }));
            }
            Action::Survey(wanted) => {
                let (step, (parameters, are_new)): (_, (Vec<_>, Vec<_>)) =
                    (running(&mut self.step)?, wanted.into_iter().unzip());
                step.drop_results(&parameters);
                let mut own = Vec::with_capacity(parameters.len());
                trainer.read(&parameters, false, &mut |_, gradient| {
                    own.push(gradient.map(|gradient| (are_new[own.len()], gradient.layout())));
                    Ok(())
                })?;
                return Ok(Some(Event::Surveyed(
                    queue.run(|channel| gather(channel, &step.context.name("survey"), &own))?,
                )));
            }
            Action::Reduce(bucket) => {
                let parameters = &machine.known().parameters;
                running(&mut self.step)?.reduce_in_tail(bucket, queue, &mut self.backends, parameters, trainer)?;
            }
            Action::RunHook(buckets) => {
                running(&mut self.step)?.run_hook(&buckets, &self.plan, &mut self.backends, trainer)?;
            }
            Action::EndTail { is_whole_step } => {
                let step = running(&mut self.step)?;
                step.end_tail(is_whole_step);
                let (name, own) = (step.context.name("end of the tail"), Some((step.context.step, &step.timing)));
                let report = custom_report(&step.context, &self.backends);
                let reports = queue.run(|channel| self.timings.gather(channel, &name, report, own))?;
                return Ok(Some(Event::TailEnded(self.judge_guest(reports))));
            }
            Action::RecordRaised(fault) => self.planner.record_raised(&fault, machine),
            Action::Record { plan_version } => {
                // On one host the close takes no time, but for that of a rank which is short of cores.
                let closing = (machine.known().hosts > 1).then_some(running(&mut self.step)?.closing_time());
                self.between_steps.begin(closing.unwrap_or_default());
                let Step { context, timing, .. } = running(&mut self.step)?;
                self.planner.commit(context);
                let (step, loss_scale, ended_unix_us) = (context.step, context.options.loss_scale, Some(unix_us()));
                let record = StepRecord { step, plan_version, loss_scale, ended_unix_us, ranks: Vec::new() };
                self.timings.end(record, std::mem::take(timing));
                self.timings.publish(queue.size(), &self.planner.log.monitor);
            }
            Action::Swap(action) => return Ok(Some(Event::Swap(self.planner.carry_out(action, queue, machine)?))),
            Action::Adopt(plan) => {
                if !plan.has_layout_of(&self.plan) {
                    self.backends.0.iter_mut().for_each(|backend| backend.forget_buffers());
                }
                self.sampler.replicas.follow(&plan, &machine.known().parameters);
                self.step.iter_mut().for_each(|step| self.planner.give_policy(&mut step.context));
                self.plan = plan;
            }
            Action::Announce => self.planner.announce(machine),
            Action::GiveUp => {
                drop(fail(queue, collectives::Error::System(failure.map(Error::to_string).unwrap_or_default())))
            }
        }
        Ok(None)
    }

    fn open(
        &mut self,
        step: u64,
        options: StepOptions,
        plan: &Plan,
        machine: &StepMachine,
        trainer: &dyn Trainer,
    ) -> Result<()> {
        let parameters = &machine.known().parameters;
        self.step = None;
        self.nonfinite.clear();
        self.additions.clear();
        self.backends.0.iter_mut().try_for_each(|backend| backend.begin_step(trainer, parameters.len()))?;
        self.planner.state().begin(options.adds_to_last);
        self.planner.note_step(step, options.is_hooked);
        let started = Instant::now();
        // Beside a device, backward may run on a thread of its own.
        if self.backends.0.len() == 1 {
            self.between_steps.follow_this_thread();
        }
        let mut own = self.between_steps.end();
        own.timing.interval_us = self.last_started.replace(started).map(|last| (started - last).as_micros() as u64);
        own.timing.skipped_batch = options.role == Role::Trains(0.0);
        let mut context = Context { step, options, started, custom: None, checks_results: self.acts_on_nonfinite };
        self.planner.give_policy(&mut context);

        let mut memories = machine.in_place_buckets().iter().zip(trainer.memories()).peekable();
        let open = |(index, bucket)| {
            let memory = memories.next_if(|(in_place, _)| in_place.index == index).map(|(_, memory)| memory);
            FilledBucket::new(bucket, Purpose::Backward(index, memory), &mut self.backends, parameters)
        };
        let buckets = plan.buckets.iter().enumerate().map(open).collect::<Result<_>>()?;
        self.backends.0.iter_mut().for_each(|backend| backend.release_spare_memory());
        self.step = Some(Step::new(context, buckets, own));
        Ok(())
    }

    /// A launch that fails during backward, as for lack of memory, is tried again when that has raised or ended. After
    /// that the other ranks' devices would wait for it in vain.
    fn launch_ahead(&mut self, machine: &StepMachine) -> Result<()> {
        let launched = running(&mut self.step)?.launch_ahead(&mut self.packed);
        if let (Err(error), None) = (&launched, machine.options()) {
            fail_later(&self.queue, error);
        }
        Ok(launched?)
    }

    fn read(&mut self, parameters: &[usize], machine: &mut StepMachine, trainer: &mut dyn Trainer) -> Result<()> {
        let step = running(&mut self.step)?;
        trainer.read(parameters, false, &mut |parameter, gradient| {
            let Some(put) = machine.read(parameter, gradient.map(Gradient::layout)) else { return Ok(()) };
            step.put(put, &machine.known().parameters, gradient, step.context.now_us())
        })
    }

    fn close(&mut self, open: Vec<OpenBucket>, mut report: Report, machine: &StepMachine) -> Result<Event> {
        let step = running(&mut self.step)?;
        step.timing.timing.overflowed = !step.own_not_finite.is_empty();
        self.watch.add(&step.context, machine.arrivals(), std::mem::take(&mut step.own_not_finite), Vec::new());
        report.swaps = self.planner.status(step.context.step, machine);
        let (samples, nonfinite) = (self.sampler.report(step.context.step), self.watch.take().unwrap_or_default());
        let (undelivered, loss_scale) =
            (policy_state::undelivered(&self.planner.state().current), step.context.options.loss_scale);
        let all = self.queue.run(|channel| {
            step.reduce_open(channel, open)?;
            let message = (
                report,
                Findings {
                    samples,
                    nonfinite,
                    custom: custom_report(&step.context, &self.backends),
                    undelivered,
                    loss_scale,
                },
            );
            let all = self.timings.gather(
                channel,
                &step.context.name("close"),
                message,
                Some((step.context.step, &step.timing)),
            );
            // The first failure is the cause; those after it only say that there was one.
            all.map_err(|error| step.first_error().unwrap_or(error))
        })?;
        self.timings.publish(self.queue.size(), &self.planner.log.monitor);
        let reports;
        (reports, self.findings) = all.into_iter().unzip();
        Ok(Event::Closed(reports))
    }

    fn abandon(&mut self, open: Vec<OpenBucket>, report: Report, may_skip: bool) -> Result<()> {
        let (mut step, (skip, skipped)) = (self.step.take().ok_or(Misuse::NoStep)?, mpsc::channel());
        let goes_on = self.queue.submit(move |channel| {
            step.reduce_open(channel, open)?;
            let closed =
                Timings::default().gather(channel, &step.context.name("close"), (report, Findings::default()), None);
            closed.map_err(|error| step.first_error().unwrap_or(error))?;
            vote(channel, &step.context, may_skip && skipped.recv_timeout(TIME_TO_SKIP).is_ok())
        })?;
        self.vote = Some(Vote { skip, goes_on });
        self.hold_trainer_back()
    }

    /// Returns what the ranks have said of their guests.
    fn judge_findings(&mut self, machine: &StepMachine, trainer: &dyn Trainer) -> Result<Vec<CustomReport>> {
        let (all, parameters) = (&mut self.findings, &machine.known().parameters);
        let judged =
            self.sampler.replicas.judge(all.iter().map(|each| &each.samples), parameters, || trainer.has_optimizer());
        if let Err(divergence) = &judged {
            self.planner.log.monitor.publish(MonitorEvent::Incident(divergence.incident().into()));
        }
        judged.map_err(bucketline_core::Error::ReplicasDiffer)?;
        self.nonfinite = NonFinite::of(all.iter().map(|each| &each.nonfinite[..]), parameters);
        Ok(all.iter_mut().map(|each| std::mem::take(&mut each.custom)).collect())
    }

    fn judge_guest(&self, reports: Vec<CustomReport>) -> Option<GuestFault> {
        let custom = self.step.as_ref()?.context.custom.as_ref()?;
        custom.verdict(reports, (self.queue.rank() == 0).then_some(&self.planner.log))
    }

    /// What follows a step that has ended well. If the trainer acts on gradients that are not finite, it waits for the
    /// devices.
    pub fn conclude(&mut self, step: &mut Step, machine: &StepMachine) -> Result<()> {
        let (context, parameters) = (&step.context, &machine.known().parameters);
        let on_devices = self.backends.0.iter().filter_map(|backend| backend.find_overflows().transpose());
        let on_devices: Vec<_> = on_devices.collect::<Result<_>>()?;
        on_devices.iter().filter(|_| self.acts_on_nonfinite).try_for_each(|later| later.wait())?;
        self.watch.add(context, machine.arrivals(), std::mem::take(&mut step.own_not_finite), on_devices);
        if self.acts_on_nonfinite {
            let own = (self.watch.take()?, context.options.loss_scale.is_some());
            let all = self.queue.run(|channel| gather(channel, &context.name("verdict"), &own))?;
            self.nonfinite.extend(NonFinite::of(all.iter().map(|(found, _)| &found[..]), parameters));
            // The results have the same bits on all ranks.
            if let (true, Some(&at)) = (self.nonfinite.is_empty(), step.results_not_finite.iter().min()) {
                let is_scaled = all.iter().any(|(_, is_scaled)| *is_scaled);
                self.nonfinite.push(NonFinite::in_result(context.step, is_scaled, &parameters[at]));
            }
        }
        self.sampler.prepare(machine.next_step(), &step.reduced, parameters);
        self.deliver_residuals(step, machine)?;
        let confirmed = self.backends.0.iter().try_for_each(|backend| backend.confirm(context.step));
        Ok(confirmed.map_err(|error| fail(&self.queue, error))?)
    }

    fn deliver_residuals(&mut self, step: &Step, machine: &StepMachine) -> Result<()> {
        let all = std::mem::take(&mut self.findings);
        let mut due: BTreeSet<usize> = all.iter().flat_map(|each| &each.undelivered).copied().collect();
        let is_dense = |result: &Reduced| matches!(result, Reduced::Dense(_) | Reduced::DeviceDense(_));
        if !due.is_empty() {
            due = &due & &step.reduced.iter().filter(|(_, result)| is_dense(result)).map(|(at, _)| *at).collect();
        }
        if !due.is_empty() {
            let (name, scale) =
                (step.context.name("undelivered gradients"), all.iter().find_map(|each| each.loss_scale));
            let (store, parameters) = (self.planner.state(), &machine.known().parameters);
            let deliver =
                |channel: &mut _| policy_state::deliver(channel, &name, store, &due, parameters, scale.unwrap_or(1.0));
            self.additions = self.queue.run(deliver)?;
        }
        Ok(())
    }

    pub fn hold_trainer_back(&self) -> Result<()> {
        self.backends.0.iter().try_for_each(|backend| backend.hold_trainer_back())
    }
}

/// A guest's state must not move in a step that overflowed anywhere, so this waits for the devices.
fn custom_report(context: &Context, backends: &Backends) -> CustomReport {
    let Some(custom) = &context.custom else { return CustomReport::default() };
    for later in backends.0.iter().filter_map(|backend| backend.find_overflows().transpose()) {
        let found = later.ok().and_then(|later| later.wait().and_then(|()| later.get()).ok()).flatten();
        if found.is_none_or(|parameters| !parameters.is_empty()) {
            custom.note_overflow();
        }
    }
    custom.report()
}
