//! One model's reducer on one rank, as a trainer calls it.

use std::collections::BTreeMap;
use std::sync::Arc;

use bucketline_collectives::{Call, ChannelQueue, Lease, RankObserver};
use bucketline_core::checks::NonFinite;
use bucketline_core::{
    Device, Forecast, Job, JobRecord, Library, LogLevel, LogRecord, Misuse, Parameter, Role, Status, Steering,
    StepMachine, StepOptions,
};
use bucketline_cuda::{DeviceSlice, Gpu};
use bucketline_kernels::Buffer;
use bucketline_telemetry::{Event, Monitor, unix_us};

use crate::backend::{Backend, Backends, Cpu, Cuda};
use crate::broadcast::DeviceBroadcasts;
use crate::checks::{Moment, Weights};
use crate::exchange::{check_same, gather, in_step};
use crate::executor::Executor;
use crate::hosts::gather_hosts;
use crate::planning::{Planner, from_rank_0};
use crate::policy_state::{self, SavedState, StateMisfit};
use crate::{Gradient, Reduced, Result, Selected, Selection, Trainer};

/// What the trainer says once.
#[derive(Default)]
pub struct Setup {
    /// The model's parameters.
    pub parameters: Vec<Parameter>,
    /// This process's ordinal for each [`Device::Cuda`].
    pub ordinals: Vec<usize>,
    /// The trainer's gradients are views of the buckets. That saves their memory, but rules out reducing one again.
    pub in_place: bool,
    /// Each step takes fresh memory as its gradients arrive, and no buffer is kept for the next.
    pub frees_buffers: bool,
    /// Whether the trainer acts on a step's gradients not being finite, and so must know before the step ends. It is
    /// the same on all ranks.
    pub acts_on_nonfinite: bool,
    /// Whether the trainer may call [`Reducer::offer_to_skip`].
    pub may_skip: bool,
}

/// Reduces a model's gradients over the ranks.
pub struct Reducer {
    machine: StepMachine,
    executor: Executor,
    devices: Vec<DeviceBroadcasts>,
    observer: RankObserver,
}

/// Setting up, and what happens between steps.
impl Reducer {
    /// A collective call. The queue must be this reducer's alone. `choose` is called on rank 0 only, and must give
    /// both policies; its failure, or theirs, is raised on every rank.
    pub fn new(
        queue: Arc<ChannelQueue>,
        Setup { parameters, ordinals, in_place, frees_buffers, acts_on_nonfinite, may_skip }: Setup,
        library: Arc<dyn Library>,
        choose: impl FnOnce() -> Result<Selection, String>,
    ) -> Result<Self> {
        let describe = |Parameter { name, shape, dtype, device, .. }: &Parameter| {
            let place = if *device == Device::Cpu { String::new() } else { format!(" on {device}") };
            (name.clone(), format!("{dtype}{shape:?}{place}"))
        };
        check_same(&queue, "parameters", &parameters.iter().map(describe).collect())?;
        // Rank 0's names and guesses hold for all, since the ranks' collectives are labelled with them.
        let parameters = from_rank_0(&queue, (queue.rank() == 0).then_some(parameters))?;
        let (job, devices, observer, threads) = queue.run(|channel| {
            let devices = ordinals.iter().map(|&ordinal| Gpu::connect(channel, ordinal).map(DeviceBroadcasts::new));
            let devices: Vec<_> = devices.collect::<Result<_, _>>()?;
            let in_place_on_devices =
                !devices.is_empty() && !gather(channel, "setting up CUDA", &in_place)?.contains(&false);
            let (rank, ranks, hosts) = (channel.rank(), channel.size(), channel.hosts());
            let job = Job { rank, ranks, hosts, in_place, in_place_on_devices, may_skip };
            Ok((job, devices, channel.observer(), channel.threads()))
        })?;

        let mut backends: Vec<Box<dyn Backend>> =
            vec![Box::new(Cpu::new(Arc::clone(&queue), threads, in_place, !frees_buffers))];
        for (number, device) in devices.iter().enumerate() {
            backends.push(Box::new(Cuda::new(Arc::clone(&device.gpu), number, job.in_place_on_devices)));
        }
        let machine = StepMachine::new(job, parameters);
        let planner = Planner::new(job.rank, machine.known(), library);
        let hosts = queue.run(gather_hosts)?;
        planner.log.monitor.describe_job(JobRecord {
            started_unix_us: unix_us(),
            hosts,
            uses_cuda: !devices.is_empty(),
        });
        let executor = Executor::new(queue, Backends(backends), planner, in_place, acts_on_nonfinite);
        let mut reducer = Self { machine, executor, devices, observer };
        reducer.set_policy(choose).map(|()| reducer)
    }

    /// The state of its steps.
    pub fn machine(&self) -> &StepMachine {
        &self.machine
    }

    /// The plan, the timings, and on rank 0 the history of swaps and the guests' log.
    pub fn monitor(&self) -> &Arc<Monitor> {
        &self.executor.planner.log.monitor
    }

    /// Where each rank is now.
    pub fn observer(&self) -> RankObserver {
        self.observer.clone()
    }

    /// On rank 0, the way for other threads to swap policies.
    pub fn steering(&self) -> Option<Arc<dyn Steering>> {
        self.executor.planner.steering()
    }

    /// On rank 0, the reduction policy that holds, unless that has failed and been taken out.
    pub fn reduction_policy(&self) -> Option<Selected> {
        self.executor.planner.reduction_policy()
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.executor.queue.rank()
    }

    /// The model's devices, in the order of their numbers.
    pub fn gpus(&self) -> Vec<Arc<Gpu>> {
        self.devices.iter().map(|device| Arc::clone(&device.gpu)).collect()
    }

    /// A collective call. The policies that `choose` gives on rank 0 hold from the next step. If that or they fail,
    /// every rank gets the error and nothing changes.
    pub fn set_policy(&mut self, choose: impl FnOnce() -> Result<Selection, String>) -> Result<()> {
        self.machine.set_policy()?;
        self.executor.planner.choose(choose);
        self.run(&mut ())
    }

    /// Refuses swaps from now on, as a hook needs.
    pub fn freeze_plan(&self) {
        self.executor.planner.note_step(self.machine.next_step(), true);
    }

    /// Checks that all ranks have the same `entries`, each a name and a description, such as a model's buffers.
    pub fn check_same(&self, what: &str, entries: Vec<(String, String)>) -> Result<()> {
        check_same(&self.executor.queue, what, &entries)
    }

    /// Every rank's `message`.
    pub fn gather(&self, what: &str, message: String) -> Result<Vec<String>> {
        Ok(self.executor.queue.run(|channel| gather(channel, &self.name(what), &message))?)
    }

    /// Copies `root`'s `buffers` to every rank.
    pub fn broadcast(&self, what: &str, root: usize, buffers: &mut [&mut [u8]]) -> Result<()> {
        let (name, queue) = (self.name(&format!("broadcast of {what}")), &self.executor.queue);
        Ok(queue.run(|channel| in_step(channel, |channel| channel.broadcast(Call::named(&name), root, buffers)))?)
    }

    /// Queues the same for `tensors` on the device of that `number`.
    pub fn broadcast_on_device(
        &mut self,
        what: &str,
        root: usize,
        number: usize,
        tensors: &[DeviceSlice],
    ) -> Result<()> {
        let name = self.name(&format!("broadcast of {what}"));
        let device = self.devices.get_mut(number).ok_or(Misuse::NoDevice(number))?;
        self.executor.between_steps.note_on_device(device.broadcast(&self.executor.queue, &name, root, tensors)?);
        Ok(())
    }

    /// Says that since its last step the trainer has made `count` collectives by other means than bucketline.
    pub fn note_unseen_collectives(&mut self, count: u32) {
        self.executor.between_steps.note_unseen_collectives(count);
    }

    /// The parameters whose weights [`Self::sample`] wants at this `moment`, in order and with repeats.
    pub fn wanted_weights(&mut self, moment: Moment) -> Vec<usize> {
        if self.executor.queue.size() > 1 { self.executor.sampler.wanted(moment) } else { Vec::new() }
    }

    /// Takes the `weights` that were wanted, for the ranks to compare. One that cannot be read is left out.
    pub fn sample(&mut self, moment: Moment, weights: &[Option<Weights<'_>>]) {
        let Executor { sampler, backends, .. } = &mut self.executor;
        sampler.sample(moment, weights, &self.machine.known().parameters, backends);
    }

    /// The steps with gradients that are not finite which have come to light since the last call. All ranks get the same.
    pub fn take_nonfinite(&mut self) -> Vec<NonFinite> {
        std::mem::take(&mut self.executor.nonfinite)
    }

    /// Shows whoever watches the job a step that was `found` so, and that no loss scaler deals with. It `is_dropped` if
    /// no rank keeps its result.
    pub fn publish_nonfinite(&self, found: &NonFinite, is_dropped: bool) {
        self.monitor().publish(Event::Incident(found.incident(is_dropped).into()));
    }

    /// Shows a warning about `rank` to whoever watches the job.
    pub fn publish_warning(&self, step: u64, rank: usize, text: String) {
        let record = LogRecord { step, rank, policy: "bucketline".into(), level: LogLevel::Warn, text };
        self.monitor().publish(Event::Log(record.into()));
    }

    /// Says that the optimizer did not take the last step, or those that it added to, so that the policy's state is
    /// left as it was before them.
    pub fn note_skipped(&mut self) {
        self.undo_policy_state();
        self.machine.next_step().checked_sub(1).inspect(|&step| self.monitor().publish(Event::Skipped(step)));
    }

    /// No optimizer will apply the gradients of the steps since its last one.
    pub fn undo_policy_state(&mut self) {
        self.executor.planner.state().undo();
    }

    /// Whether the reduction policy keeps state from step to step, or may.
    pub fn has_policy_state(&self) -> bool {
        self.executor.planner.policy.slots.values().any(|slots| !slots.is_empty())
    }

    /// This rank's state of the reduction policy, by the parameters' names.
    pub fn policy_state(&mut self) -> Result<BTreeMap<String, SavedState>> {
        let (planner, parameters) = (&mut self.executor.planner, &self.machine.known().parameters);
        Ok(policy_state::save(&Arc::clone(&planner.state().current), &planner.policy.slots, parameters)?)
    }

    /// Replaces that state. If `saved` does not fit the policy, nothing changes.
    pub fn load_policy_state(&mut self, saved: BTreeMap<String, SavedState>) -> Result<(), StateMisfit> {
        let planner = &mut self.executor.planner;
        policy_state::load(saved, &planner.policy.slots, &self.machine.known().parameters)
            .map(|state| planner.state().replace(state))
    }

    /// Gradient that an earlier policy had not delivered. The trainer must add it to those of the results of
    /// [`Self::finish`], which have the same type and order.
    pub fn take_additions(&mut self) -> Vec<(usize, Buffer)> {
        std::mem::take(&mut self.executor.additions)
    }

    fn name(&self, what: &str) -> String {
        format!("step {}, {what}", self.machine.next_step())
    }

    fn run(&mut self, trainer: &mut dyn Trainer) -> Result<()> {
        self.executor.run(&mut self.machine, trainer)
    }
}

/// A step. The [`StepMachine`] says what each of these means.
impl Reducer {
    /// A forward begins, whose backward may be `synchronised`.
    pub fn begin_forward(&mut self, synchronised: bool) -> Result<()> {
        self.executor.between_steps.follow_this_thread();
        self.machine.begin_forward(synchronised);
        self.run(&mut ())
    }

    /// Starts a step.
    pub fn begin(&mut self, options: StepOptions, forecast: Forecast, trainer: &mut dyn Trainer) -> Result<()> {
        self.abandon(trainer)?;
        self.machine.begin(options, forecast);
        self.run(trainer)
    }

    /// Notes that `parameter` has a new gradient, without reading it now.
    pub fn touch(&mut self, parameter: usize) {
        self.machine.touch(parameter);
    }

    /// Notes that backward has made `count` collectives of its own on devices, before the gradient of `parameter`.
    pub fn note_collectives(&mut self, parameter: Option<usize>, count: u64) {
        self.machine.note_collectives(parameter, count);
    }

    /// Takes `parameter`'s gradient so far, and says whether it went into its bucket. [`Self::launch_due`] must follow.
    pub fn arrive(&mut self, parameter: usize, gradient: Option<Gradient<'_>>) -> Result<bool> {
        let now_us = self.executor.step.as_mut().map_or(0, |step| step.note_arrival(parameter));
        let put = self.machine.arrive(parameter, gradient.map(Gradient::layout), now_us);
        let (Some(put), Some(step)) = (put, &mut self.executor.step) else { return Ok(false) };
        step.put(put, &self.machine.known().parameters, gradient, now_us)?;
        Ok(put.status == Status::Used)
    }

    /// The place of `parameter` in a bucket in main memory that has not been launched.
    pub fn place_of(&self, parameter: usize) -> Option<Lease> {
        let (bucket, position) = self.executor.plan.place_of(parameter)?;
        self.executor.step.as_ref()?.lease(bucket, position)
    }

    /// Whether the trainer keeps the gradients of `parameter` from step to step.
    pub fn is_kept(&self, parameter: usize) -> bool {
        self.executor.backends.0.iter().any(|backend| backend.is_kept(parameter))
    }

    /// Launches the buckets that are full. On a device that can wait for other ranks, while NCCL connects to them.
    /// Returns the parameters whose new gradients have been packed on a device.
    pub fn launch_due(&mut self, trainer: &mut dyn Trainer) -> Result<Vec<usize>> {
        self.executor.packed.clear();
        self.run(trainer).map(|()| std::mem::take(&mut self.executor.packed))
    }

    /// Ends the step, and returns the reduced gradient of each parameter that some rank has a new one for. A hook has
    /// written its own.
    pub fn finish(&mut self, trainer: &mut dyn Trainer) -> Result<Vec<(usize, Reduced)>> {
        let has_joined = self.machine.options().is_some_and(|options| matches!(options.role, Role::Joined { .. }));
        self.machine.end_backward()?;
        let (ran, step) = (self.run(trainer), self.executor.step.take());
        let results = ran.and_then(|()| {
            let mut step = step.ok_or(Misuse::NoStep)?;
            self.executor.conclude(&mut step, &self.machine).map(|()| step.reduced)
        });
        match (results, self.executor.hold_trainer_back()) {
            // Such a rank is inside `Join`, where nobody could catch an error and go on as the other ranks may.
            (Err(error), _) if has_joined && error.is_on_all_ranks() => Ok(Vec::new()),
            (Ok(_), Err(error)) => Err(error),
            (results, _) => results,
        }
    }

    /// Ends a step whose backward failed. It does not wait for the other ranks, except for buckets that are being
    /// reduced in place, and for a hook that overlaps backward.
    pub fn abandon(&mut self, trainer: &mut dyn Trainer) -> Result<()> {
        self.machine.abandon();
        self.run(trainer)
    }

    /// Says that this rank will take part in the next step with weight 0.
    pub fn offer_to_skip(&mut self) -> Result<()> {
        self.machine.offer_to_skip();
        self.run(&mut ())
    }

    /// Says that this rank goes on without skipping, so that the others need not wait.
    pub fn decline_to_skip(&mut self) -> Result<()> {
        self.machine.decline_to_skip();
        self.run(&mut ())
    }
}
