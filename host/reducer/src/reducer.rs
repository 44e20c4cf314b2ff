//! One model's reducer on one rank.

use std::sync::Arc;
use std::time::Instant;

use bucketline_collectives::{self as collectives, Backing, Call, Channel, Lane, Lease};

use crate::agreement::check_same;
use crate::bucket::{Context, Filling};
use crate::close::{self, Report};
use crate::plan::{self, Bucket, Plan};
use crate::planner::{Arrival, Planner};
use crate::pool::Pool;
use crate::step::{Closed, Step, in_step};
use crate::tail::Tail;
use crate::{
    Bucketing, Error, Event, Gradient, Gradients, Hook, Monitor, Parameter, RankTiming, Reduced, Result, StepRecord,
};

/// How the buffers of dense buckets are used.
#[derive(Clone, Copy, Debug)]
pub struct Buffers {
    /// The trainer's gradients are views of the buckets. That saves their memory, but rules out reducing one again.
    pub in_place: bool,
    /// They are kept between steps. If not, each step takes fresh memory as its gradients arrive.
    pub retained: bool,
}

/// Averages a model's gradients over the ranks.
pub struct Reducer {
    lane: Arc<Lane>,
    planner: Planner,
    /// Empty until a step has shown the order of the gradients, so that step reduces everything after backward.
    plan: Arc<Plan>,
    pool: Pool,
    in_place: bool,
    monitor: Arc<Monitor>,
    /// Marks the parameters that have had a gradient since the last finished step.
    touched: Vec<bool>,
    /// For each parameter, the most times that its gradient has arrived in one backward.
    expected: Vec<u32>,
    next_step: u64,
    step: Option<Step>,
}

impl Reducer {
    /// A collective call. The lane must be this reducer's alone. `load_policy` is called on rank 0 only.
    pub fn new(
        lane: Arc<Lane>,
        parameters: Vec<Parameter>,
        buffers: Buffers,
        load_policy: impl FnOnce() -> Result<Box<dyn Bucketing>, String>,
    ) -> Result<Self> {
        let count = parameters.len();
        let described = parameters.iter().map(|p| (p.name.clone(), format!("{}{:?}", p.dtype, p.shape))).collect();
        let planner = lane.run(|channel| {
            Ok(check_same(channel, "parameters", described)
                .and_then(|()| Planner::new(channel, parameters, load_policy)))
        })??;
        Ok(Self {
            monitor: Arc::new(Monitor::new(planner.record())),
            lane,
            planner,
            plan: Arc::default(),
            pool: Pool::new(buffers),
            in_place: buffers.in_place,
            touched: vec![false; count],
            expected: vec![1; count],
            next_step: 0,
            step: None,
        })
    }

    /// The plan and the timings.
    pub fn monitor(&self) -> &Arc<Monitor> {
        &self.monitor
    }

    /// Checks that all ranks have the same `entries`, each a name and a description, such as a model's buffers.
    pub fn check_same(&self, what: &str, entries: Vec<(String, String)>) -> Result<()> {
        self.lane.run(|channel| Ok(check_same(channel, what, entries)))?
    }

    /// Copies `root`'s `buffers` to every rank, between steps.
    pub fn broadcast(&self, what: &str, root: usize, buffers: &mut [&mut [u8]]) -> Result<()> {
        let name = format!("step {}, broadcast of {what}", self.next_step);
        Ok(self.lane.run(|channel| in_step(channel, |channel| channel.broadcast(Call::named(&name), root, buffers)))?)
    }

    /// Notes that `parameter` has a new gradient, which the next finished step must reduce, without reading it now.
    pub fn touch(&mut self, parameter: usize) {
        self.touched[parameter] = true;
    }

    /// Starts a step. `counts` says whether this rank is in the mean's divisor. If `hooked`, no bucket is launched
    /// during backward, and [`Reducer::finish`] needs a hook.
    pub fn begin(&mut self, counts: bool, hooked: bool) -> Result<()> {
        self.abandon()?;
        let context = Context { step: self.next_step, started: Instant::now(), counts };
        let plan = if hooked { Arc::default() } else { Arc::clone(&self.plan) };
        let open = (0..plan.buckets.len()).map(|index| self.filling(index)).collect::<Result<_>>()?;
        self.step = Some(Step::new(context, plan, open, self.touched.len()));
        self.next_step += 1;
        Ok(())
    }

    /// Takes `parameter`'s gradient so far, and launches the buckets that are full. When buffers are used in place,
    /// it may return the gradient's place, which is to be the gradient from now on.
    pub fn arrive(&mut self, parameter: usize, gradient: Option<Gradient<'_>>) -> Result<Option<Lease>> {
        self.touched[parameter] |= gradient.is_some();
        let Some(step) = &mut self.step else { return Ok(None) };
        let times = step.count(parameter);
        if times < self.expected[parameter] {
            return Ok(None);
        }
        self.expected[parameter] = times;
        let went_in = step.put(parameter, &self.planner.parameters[parameter], gradient, true)?;
        let place = (self.in_place && went_in && gradient.is_some()).then(|| step.lease(parameter)).flatten();
        step.launch_full(&self.lane)?;
        Ok(place)
    }

    /// Ends a step whose backward failed. The other ranks' step ends with [`Error::Abandoned`]. It does not wait for
    /// them, except for buckets that are being reduced in place.
    pub fn abandon(&mut self) -> Result<()> {
        let Some(step) = self.step.take() else { return Ok(()) };
        let waited = if self.in_place { step.await_launched() } else { Ok(()) };
        let (report, backward_us) = (Report { abandoned: true, ..Report::default() }, step.context.now_us());
        self.lane.submit(move |channel| step.withheld().close(channel, report, backward_us).map(drop))?;
        waited
    }

    /// Ends the step, and returns the mean gradient of each parameter that some rank has a new one for. With a
    /// `hook`, that does the reducing instead, the plan only ever grows, and nothing is returned.
    pub fn finish(
        &mut self,
        gradients: &mut dyn Gradients,
        hook: Option<&mut dyn Hook>,
    ) -> Result<Vec<(usize, Reduced)>> {
        let mut step = self.step.take().ok_or_else(|| Error::Misuse("no step has begun".into()))?;
        let (context, backward_us, arrivals) = (step.context, step.context.now_us(), step.arrivals());
        let flushed = gradients.read(&step.missing(), false, &mut |index, gradient| {
            step.put(index, &self.planner.parameters[index], gradient, self.touched[index]).map(drop)
        });
        if let Err(error) = flushed {
            self.step = Some(step);
            return self.abandon().and(Err(error));
        }

        let report = Report { in_place: self.in_place, ..step.report(&self.touched) };
        let Closed { outcomes, reports } = self.lane.run(|channel| step.close(channel, report, backward_us))?;
        let strays = close::verdict(context.step, &reports, &self.planner.parameters)?;
        let mut reduced = Vec::new();
        for (index, outcome) in outcomes.into_iter().enumerate() {
            let outcome = outcome?;
            outcome.segment.into_iter().for_each(|segment| self.pool.give_back(index, segment));
            reduced
                .extend(outcome.reduced.into_iter().filter(|(parameter, _)| strays.binary_search(parameter).is_err()));
        }
        let timings: Vec<_> = reports.into_iter().map(|report| report.timing).collect();
        if strays.is_empty() && hook.is_none() {
            self.publish_step(context, timings);
        } else {
            let rest = Rest { context, strays, arrivals, timing: timings[self.lane.rank()].clone() };
            reduced
                .extend(self.on_the_channel(|reducer, channel| reducer.finish_rest(channel, rest, gradients, hook))?);
        }
        self.touched.fill(false);
        Ok(reduced)
    }

    /// Runs the part of a step that mixes collectives with calls that can fail on one rank alone.
    fn on_the_channel<T>(&mut self, work: impl FnOnce(&mut Self, &mut Channel) -> Result<T>) -> Result<T> {
        Arc::clone(&self.lane).run(|channel| {
            Ok(work(self, channel).inspect_err(|error| match error {
                // Every rank has found the same fault in a gradient, so they are still in step.
                Error::Collective(collectives::Error::Invalid(_)) => {}
                other => drop(channel.fail(collectives::Error::System(other.to_string()))),
            }))
        })?
    }

    fn finish_rest(
        &mut self,
        channel: &mut Channel,
        Rest { context, strays, arrivals, mut timing }: Rest,
        gradients: &mut dyn Gradients,
        hook: Option<&mut dyn Hook>,
    ) -> Result<Vec<(usize, Reduced)>> {
        let touched = self.touched.clone();
        let mut tail = Tail { channel, context, gradients, touched: &touched };
        let used = tail.survey(&strays)?;
        let is_first = self.plan.buckets.is_empty();
        let news = used.iter().filter(|&&(parameter, layout)| self.planner.learn(parameter, layout)).count() > 0;
        let mut arrivals = news.then_some(arrivals);
        // Nothing has been reduced yet in these cases, so the new plan can serve this step already.
        if let Some(arrivals) = arrivals.take_if(|_| is_first || hook.is_some()) {
            self.replan(tail.channel, arrivals, is_first)?;
        }

        let mut reduced = Vec::new();
        if let Some(hook) = hook {
            self.pool.clear();
            timing.buckets = tail.run_hook(hook, &self.plan, &used)?;
        } else if is_first {
            for index in 0..self.plan.buckets.len() {
                let outcome = tail.reduce(self.filling(index)?, &self.planner.parameters)?;
                outcome.segment.into_iter().for_each(|segment| self.pool.give_back(index, segment));
                timing.buckets.push(outcome.timing);
                reduced.extend(outcome.reduced);
            }
        } else {
            let parameters = &self.planner.parameters;
            for (layout, group) in plan::group_by_kind(used, parameters) {
                let bucket = Arc::new(Bucket::new("tail", &group, layout, parameters));
                let filling = Filling::new(&bucket, parameters, |bytes| self.lane.allocate(bytes, Backing::AtOnce))?;
                reduced.extend(tail.reduce(filling, parameters)?.reduced);
            }
        }
        timing.exposed_us = context.now_us() - timing.backward_us;
        let timings = tail.channel.gather_messages(Call::named(&format!("step {}, timings", context.step)), &timing)?;
        self.publish_step(context, timings);
        arrivals.map_or(Ok(()), |arrivals| self.replan(tail.channel, arrivals, true))?;
        Ok(reduced)
    }

    fn filling(&mut self, index: usize) -> Result<Filling> {
        Filling::new(&self.plan.buckets[index], &self.planner.parameters, |bytes| {
            self.pool.take(index, bytes, &self.lane)
        })
    }

    fn replan(&mut self, channel: &mut Channel, arrivals: Vec<Option<Arrival>>, ask_policy: bool) -> Result<()> {
        self.plan = Arc::new(self.planner.replan(channel, arrivals, ask_policy)?);
        self.pool.clear();
        self.monitor.publish(Event::Plan(Arc::new(self.planner.record())));
        Ok(())
    }

    fn publish_step(&self, context: Context, ranks: Vec<RankTiming>) {
        let record = StepRecord { step: context.step, plan_version: self.planner.version(), ranks };
        self.monitor.publish(Event::Step(Arc::new(record)));
    }
}

/// What is left of a step whose close found strays.
struct Rest {
    context: Context,
    strays: Vec<usize>,
    arrivals: Vec<Option<Arrival>>,
    timing: RankTiming,
}
