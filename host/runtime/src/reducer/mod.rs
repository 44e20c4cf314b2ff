//! One model's reducer on one rank.

mod checking;
mod devices;
mod failing;
mod finish;

use std::sync::Arc;
use std::time::Instant;

use bucketline_collectives::{self as collectives, Call, Channel, ChannelQueue, Lease, RankObserver};
use bucketline_cuda::{DeviceSlice, StreamId};

use self::devices::Devices;
use self::failing::Failed;
use crate::agreement::check_same;
use crate::checks::{Forwards, NonFinite, NonFiniteWatch, Replicas};
use crate::custom::CustomStep;
use crate::plan::{Bucket, Plan};
use crate::planning::Planner;
use crate::stepping::{Context, Filling, Overlap, Pool, Step, in_step};
use crate::timekeeper::Timekeeper;
use crate::{
    Buffers, Device, Error, Event, Forecast, Gradient, Gradients, InPlaceBucket, Library, Monitor, Parameter, Result,
    Selection, Steering,
};

/// What the trainer says once.
pub struct Setup {
    /// The model's parameters.
    pub parameters: Vec<Parameter>,
    /// How the buffers of dense buckets on the CPU are used.
    pub buffers: Buffers,
    /// This process's ordinal for each [`Device::Cuda`].
    pub ordinals: Vec<usize>,
    /// Whether the trainer acts on a step's gradients not being finite, and so must know before the step ends. It is
    /// the same on all ranks.
    pub acts_on_nonfinite: bool,
    /// Whether the trainer may call [`Reducer::offer_to_skip`].
    pub may_skip: bool,
}

/// What the trainer says at the start of a step.
#[derive(Clone, Copy, Default)]
pub struct StepOptions<'a> {
    /// This rank's weight in the mean: finite, and not negative. With 0 it must bring no gradient.
    pub weight: f64,
    /// Whether [`Reducer::finish`] will be given a hook. If so, no bucket is launched during backward.
    pub hooked: bool,
    /// The factor that the loss was scaled by, where it is known.
    pub loss_scale: Option<f32>,
    /// The trainer's current stream on each device.
    pub streams: &'a [StreamId],
    /// The memory for each of [`Reducer::in_place_buckets`].
    pub memories: &'a [DeviceSlice],
    /// What is known of a backward on devices.
    pub forecast: Forecast<'a>,
}

/// Reduces a model's gradients over the ranks.
pub struct Reducer {
    queue: Arc<ChannelQueue>,
    planner: Planner,
    plan: Arc<Plan>,
    pool: Pool,
    devices: Devices,
    in_place_buckets: Arc<[InPlaceBucket]>,
    overlap: Overlap,
    /// Marks the parameters that this step's forecast has as unreached.
    unreached: Vec<bool>,
    timekeeper: Timekeeper,
    replicas: Replicas,
    forwards: Forwards,
    nonfinite_watch: NonFiniteWatch,
    nonfinite: Vec<NonFinite>,
    acts_on_nonfinite: bool,
    may_skip: bool,
    failed: Option<Failed>,
    /// The next step's [`Context::unit_weight`], once some step has had other weights than 1.
    unit_weight: Option<f64>,
    /// Marks the parameters that have had a gradient since the last finished step.
    touched: Vec<bool>,
    /// For each parameter, the most times that its gradient has arrived in one backward.
    expected: Vec<u32>,
    next_step: u64,
    last_started: Option<Instant>,
    observer: RankObserver,
    threads: usize,
    /// Whether a step may hold its last bucket until backward ends. Among several hosts, overlap is worth more.
    may_hold: bool,
    step: Option<Step>,
    /// A guest's work in the last step, which counts once the next begins without that one having been skipped.
    uncommitted: Option<Arc<CustomStep>>,
}

impl Reducer {
    /// A collective call. The queue must be this reducer's alone. `choose` is called on rank 0 only, and must give
    /// both policies; its failure, or theirs, is raised on every rank.
    pub fn new(
        queue: Arc<ChannelQueue>,
        Setup { parameters, buffers, ordinals, acts_on_nonfinite, may_skip }: Setup,
        library: Arc<dyn Library>,
        choose: impl FnOnce() -> Result<Selection, String>,
    ) -> Result<Self> {
        let count = parameters.len();
        let describe = |Parameter { name, shape, dtype, device, .. }: &Parameter| {
            let place = if *device == Device::Cpu { String::new() } else { format!(" on {device}") };
            (name.clone(), format!("{dtype}{shape:?}{place}"))
        };
        let described = parameters.iter().map(describe).collect();
        let planner = queue.run(|channel| {
            Ok(check_same(channel, "parameters", described).and_then(|()| Planner::new(channel, parameters, library)))
        })??;
        let (observer, threads, hosts) =
            queue.run(|channel| Ok((channel.observer(), channel.threads(), channel.hosts())))?;
        let devices = queue.run(|channel| Devices::connect(channel, &ordinals, buffers.in_place))?;
        let overlap = Overlap::new(!ordinals.is_empty() && queue.size() > 1);
        let mut reducer = Self {
            queue,
            planner,
            plan: Arc::default(),
            pool: Pool::new(buffers),
            devices,
            in_place_buckets: Arc::default(),
            overlap,
            unreached: vec![false; count],
            timekeeper: Timekeeper::default(),
            replicas: Replicas::default(),
            forwards: Forwards::default(),
            nonfinite_watch: NonFiniteWatch::default(),
            nonfinite: Vec::new(),
            acts_on_nonfinite,
            may_skip,
            failed: None,
            unit_weight: None,
            touched: vec![false; count],
            expected: vec![1; count],
            next_step: 0,
            last_started: None,
            observer,
            threads,
            may_hold: hosts == 1 && !buffers.in_place,
            step: None,
            uncommitted: None,
        };
        reducer.set_policy(choose)?;
        Ok(reducer)
    }

    /// The plan, the timings, and on rank 0 the history of swaps and the guests' log.
    pub fn monitor(&self) -> &Arc<Monitor> {
        &self.planner.journal.monitor
    }

    /// The buckets on devices for which the next step needs the trainer's memory. It is the same list until they change.
    pub fn in_place_buckets(&self) -> &Arc<[InPlaceBucket]> {
        &self.in_place_buckets
    }

    /// Where each rank is now.
    pub fn observer(&self) -> RankObserver {
        self.observer.clone()
    }

    /// On rank 0, the way for other threads to swap policies.
    pub fn steering(&self) -> Option<Arc<dyn Steering>> {
        self.planner.steering()
    }

    /// A collective call, between steps. The policies that `choose` gives on rank 0 hold from the next step. If that
    /// or they fail, every rank gets the error and nothing changes.
    pub fn set_policy(&mut self, choose: impl FnOnce() -> Result<Selection, String>) -> Result<()> {
        if self.step.is_some() {
            return Err(Error::Misuse("policies cannot be set in the middle of a step".into()));
        }
        let outcome =
            self.on_the_channel(|reducer, channel| reducer.planner.set_policy(channel, reducer.next_step, choose))?;
        outcome.map_err(Error::Policy)?;
        self.adopt_plan();
        self.planner.announce();
        Ok(())
    }

    /// Checks that all ranks have the same `entries`, each a name and a description, such as a model's buffers.
    pub fn check_same(&self, what: &str, entries: Vec<(String, String)>) -> Result<()> {
        self.queue.run(|channel| Ok(check_same(channel, what, entries)))?
    }

    /// Every rank's `message`, between steps.
    pub fn gather(&self, what: &str, message: &str) -> Result<Vec<String>> {
        let (name, own) = (format!("step {}, {what}", self.next_step), message.to_owned());
        Ok(self.queue.run(|channel| in_step(channel, |channel| channel.gather_messages(Call::named(&name), &own)))?)
    }

    /// The parameters that have had a gradient since the last finished step.
    pub fn unreduced(&self) -> Vec<usize> {
        (0..self.touched.len()).filter(|&at| self.touched[at]).collect()
    }

    /// Copies `root`'s `buffers` to every rank, between steps.
    pub fn broadcast(&self, what: &str, root: usize, buffers: &mut [&mut [u8]]) -> Result<()> {
        let name = format!("step {}, broadcast of {what}", self.next_step);
        Ok(self
            .queue
            .run(|channel| in_step(channel, |channel| channel.broadcast(Call::named(&name), root, buffers)))?)
    }

    /// Notes that `parameter` has a new gradient, which the next finished step must reduce, without reading it now.
    pub fn touch(&mut self, parameter: usize) {
        self.touched[parameter] = true;
    }

    /// Refuses swaps from now on, as a hook needs.
    pub fn freeze_plan(&self) {
        self.planner.note_step(self.next_step, true);
    }

    /// Says that the optimizer did not take the last step, so that a guest's state is left as it was before it.
    pub fn note_skipped(&mut self) {
        self.uncommitted = None;
        self.next_step.checked_sub(1).into_iter().for_each(|step| self.monitor().publish(Event::Skipped(step)));
    }

    /// Starts a step.
    pub fn begin(&mut self, options: StepOptions<'_>) -> Result<()> {
        let StepOptions { weight, hooked, loss_scale, streams, memories, forecast } = options;
        self.abandon()?;
        self.decline_to_skip();
        self.nonfinite.clear();
        let devices = self.devices.begin(streams, self.touched.len())?;
        self.uncommitted.take().inspect(|custom| custom.commit());
        self.planner.note_step(self.next_step, hooked);
        let started = Instant::now();
        let interval_us = self.last_started.replace(started).map(|last| (started - last).as_micros() as u64);
        let mut context = Context {
            step: self.next_step,
            started,
            interval_us,
            weight,
            unit_weight: self.unit_weight.unwrap_or(1.0),
            loss_scale,
            custom: None,
            threads: self.threads,
            devices,
            checks_results: self.acts_on_nonfinite,
            findings: Arc::default(),
        };
        self.follow_guest(&mut context);
        let plan = if hooked { Arc::default() } else { Arc::clone(&self.plan) };
        let filling = |(index, bucket): (usize, &Arc<Bucket>)| {
            Filling::new(bucket, &self.planner.known.parameters, &context, || {
                self.pool.take(index, bucket, &self.queue)
            })
        };
        let mut buckets: Vec<_> = plan.buckets.iter().enumerate().map(filling).collect::<Result<_>>()?;
        for (bucket, memory) in self.in_place_buckets.iter().zip(memories).filter(|_| !hooked) {
            buckets[bucket.index].place_in(memory);
        }
        self.queue.trim();
        let count = self.touched.len();
        let overlap = self.overlap.begin(&self.queue, self.next_step, count, forecast)?;
        self.unreached.fill(false);
        forecast.unreached.iter().for_each(|&parameter| self.unreached[parameter] = true);
        self.step = Some(Step::new(context, overlap, plan, buckets, count, self.may_hold));
        self.next_step += 1;
        Ok(())
    }

    /// Puts in what the parameters on devices have that backward is not expected to reach, so that their buckets do not
    /// wait for its end. It does nothing if such a forecast has been wrong before.
    pub fn skip_unreached(&mut self, gradients: &mut dyn Gradients) -> Result<()> {
        let Some(step) = self.step.as_mut().filter(|_| !self.overlap.is_blind) else { return Ok(()) };
        let is_skipped = |&at: &usize| self.unreached[at] && self.plan.is_queued_on_device(at);
        gradients.read(&(0..self.unreached.len()).filter(is_skipped).collect::<Vec<_>>(), false, &mut |at, gradient| {
            step.put(at, &self.planner.known.parameters[at], gradient, self.touched[at]).map(drop)
        })
    }

    /// Whether this step wants [`Self::note_collectives`] for each gradient, and not only at the end of backward.
    pub fn counts_collectives(&self) -> bool {
        self.step.as_ref().is_some_and(|step| step.overlap.counts_collectives())
    }

    /// Notes that backward has made `count` collectives of its own on devices, before the gradient of `parameter`.
    pub fn note_collectives(&mut self, parameter: Option<usize>, count: u64) {
        self.step.iter_mut().for_each(|step| step.overlap.note_collectives(parameter, count));
    }

    /// The place of `parameter` in an open bucket, if its gradient can lie there once it has arrived.
    pub fn place_of(&self, parameter: usize) -> Option<Lease> {
        self.step.as_ref().filter(|step| self.pool.buffers.in_place || step.holds(parameter))?.lease(parameter)
    }

    /// Whether the trainer keeps the gradients of `parameter` from step to step, so that its results are best copied.
    pub fn is_kept(&self, parameter: usize) -> bool {
        self.pool.is_kept(parameter)
    }

    /// Takes `parameter`'s gradient so far, and returns [`Self::place_of`] it if it was copied there.
    pub fn arrive(&mut self, parameter: usize, gradient: Option<Gradient<'_>>) -> Result<Option<Lease>> {
        self.touched[parameter] |= gradient.is_some();
        let Some(step) = &mut self.step else { return Ok(None) };
        let times = step.count(parameter);
        self.overlap.is_blind |= self.unreached[parameter] || times > 1;
        if times < self.expected[parameter] {
            return Ok(None);
        }
        self.expected[parameter] = times;
        let went_in = step.put(parameter, &self.planner.known.parameters[parameter], gradient, true)?;
        Ok((went_in && gradient.is_some()).then(|| self.place_of(parameter)).flatten())
    }

    /// Whether [`Self::launch_due`] has anything to do.
    pub fn has_bucket_due(&self) -> bool {
        self.step.as_ref().is_some_and(Step::has_bucket_due)
    }

    /// Launches the buckets that are full. On a device that can wait for other ranks, while NCCL connects to them.
    /// Returns the parameters whose new gradients have been packed on a device.
    pub fn launch_due(&mut self) -> Result<Vec<usize>> {
        self.step.as_mut().map_or(Ok(Vec::new()), |step| step.launch_due(&self.queue))
    }

    /// Runs work that mixes collectives with calls that can fail on one rank alone.
    fn on_the_channel<T>(&mut self, work: impl FnOnce(&mut Self, &mut Channel) -> Result<T>) -> Result<T> {
        Arc::clone(&self.queue).run(|channel| {
            Ok(work(self, channel).inspect_err(|error| {
                if !error.leaves_ranks_in_step() {
                    channel.fail(collectives::Error::System(error.to_string()));
                }
            }))
        })?
    }

    /// Switches to the planner's latest plan.
    fn adopt_plan(&mut self) {
        let plan = self.planner.plan();
        if !plan.has_layout_of(&self.plan) {
            self.pool.clear();
        }
        let parameters = &self.planner.known.parameters;
        self.replicas.follow((0..parameters.len()).filter(|&at| plan.place_of(at).is_some()).collect(), parameters);
        self.plan = Arc::new(plan);
        self.choose_in_place_buckets();
    }

    fn choose_in_place_buckets(&mut self) {
        let chosen =
            if self.devices.in_place { self.plan.in_place_buckets(self.unit_weight.is_some()) } else { Vec::new() };
        if *chosen != *self.in_place_buckets {
            self.in_place_buckets = chosen.into();
        }
    }

    /// Gives `context` the guest of the latest plan.
    fn follow_guest(&self, context: &mut Context) {
        let continued = |guest| context.custom.clone().filter(|custom| Arc::ptr_eq(&custom.guest, guest));
        let begun = |guest| CustomStep::new(guest, context.step, context.weight > 0.0);
        context.custom = self.planner.custom.as_ref().map(|guest| continued(guest).unwrap_or_else(|| begun(guest)));
    }
}
