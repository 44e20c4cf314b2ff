//! The state machine of a step.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use super::actions::{Action, Event, GuestFault, Put};
use super::backward::{Backward, Start};
use super::options::{Forecast, Job, StepOptions};
use super::overlap::Overlap;
use super::report::{self, Report};
use super::tail::Tail;
use super::weights::UnitWeight;
use crate::checks::Forwards;
use crate::ownership::{self, Place};
use crate::plan::{Arrival, InPlaceBucket, Launch, Observations, Plan, PlanSpec};
use crate::swap::SwapMachine;
use crate::{
    Device, Error, Fallback, GradientUse, Layout, Misuse, Owner, Parameter, PlanRequest, Result, Shares, SwapAction,
};

/// How far a step has come. Most phases wait for the event of one action.
#[derive(Default)]
enum Phase {
    #[default]
    Idle,
    /// A step that `is_repeat` has all of its gradients already.
    Opening {
        backward: Box<Backward>,
        is_repeat: bool,
    },
    Backward(Box<Backward>),
    Flushing(Box<Backward>),
    /// Backward has ended or raised, and the order of the last buckets depends on the other ranks' forecasts.
    AwaitingForecasts {
        backward: Box<Backward>,
        has_raised: bool,
    },
    Closing(Box<Backward>),
    /// Backward has raised on other `ranks`, which may still skip their batches.
    Voting {
        options: StepOptions,
        ranks: Vec<usize>,
    },
    /// It has raised on this one.
    Abandoned,
    Skipping,
    /// The error, if there is one, comes after those of the checks.
    Settling(Box<Tail>, Option<Error>),
    /// A failed guest is being taken out.
    FallingBack(Box<Tail>),
    Surveying(Box<Tail>),
    Replanning(Box<Tail>),
    Reducing(Box<Tail>),
    Swapping,
}

/// One model's steps on one rank.
///
/// After each call that takes `&mut self`, carry out the [actions](Self::next_action) in order, and give their outcomes
/// to [`Self::handle`]. An error ends a step, but the actions that follow it must still be carried out.
pub struct StepMachine {
    job: Job,
    phase: Phase,
    actions: VecDeque<Action>,
    next_step: u64,
    swaps: SwapMachine,
    plan: Arc<Plan>,
    adopted_version: Option<u64>,
    in_place_buckets: Arc<[InPlaceBucket]>,
    overlap: Overlap,
    unit_weight: UnitWeight,
    forwards: Forwards,
    mean_bytes: usize,
    /// Marks the parameters that have had a gradient since the last step that ended well.
    touched: Vec<bool>,
    /// For each parameter, the most times that its gradient has arrived in one backward.
    expected: Vec<u32>,
    /// Those of the last backward that ended well on this rank.
    arrivals: Arc<[Option<Arrival>]>,
}

/// What the trainer does.
impl StepMachine {
    /// It has no plan until [`Self::set_policy`].
    pub fn new(job: Job, parameters: Vec<Parameter>) -> Self {
        let count = parameters.len();
        Self {
            job,
            phase: Phase::Idle,
            actions: VecDeque::new(),
            next_step: 0,
            plan: Arc::default(),
            adopted_version: None,
            in_place_buckets: Arc::default(),
            overlap: Overlap::new(job.ranks > 1 && parameters.iter().any(|each| each.device != Device::Cpu)),
            unit_weight: UnitWeight::default(),
            forwards: Forwards::default(),
            mean_bytes: parameters.iter().map(Parameter::bytes).fold(0, usize::saturating_add) / count.max(1),
            touched: vec![false; count],
            expected: vec![1; count],
            arrivals: Arc::default(),
            swaps: SwapMachine::new(Observations::new(parameters, job.ranks, job.hosts)),
        }
    }

    /// Switches to the policies that the trainer has chosen on rank 0. All ranks must call it, between steps.
    pub fn set_policy(&mut self) -> Result<(), Misuse> {
        if self.backward().is_some() {
            return Err(Misuse::PolicyInStep);
        }
        self.decline_to_skip();
        let first = self.swaps.request(self.next_step, PlanRequest::Chosen);
        self.swap(first, Phase::Swapping);
        Ok(())
    }

    /// A forward begins that may be differentiated, and whose backward may be `synchronised`.
    pub fn begin_forward(&mut self, synchronised: bool) {
        self.decline_to_skip();
        synchronised.then(|| self.forwards.note());
    }

    /// Starts a step. One whose backward has not ended must have been [abandoned](Self::abandon).
    pub fn begin(&mut self, options: StepOptions, forecast: Forecast) {
        self.decline_to_skip();
        let reaches_nothing = || Forecast { unreached: (0..self.touched.len()).collect(), ..Forecast::default() };
        let forecast = if options.is_idle() { reaches_nothing() } else { forecast };
        self.open(options, forecast, false);
    }

    /// Notes that `parameter` has a new gradient, which the next step must reduce, without placing it now.
    pub fn touch(&mut self, parameter: usize) {
        self.touched[parameter] = true;
    }

    /// A gradient so far has come, in that `layout`, or none. Returns where it goes, before the actions are carried out.
    pub fn arrive(&mut self, parameter: usize, layout: Option<Layout>, time_us: u64) -> Option<Put> {
        self.touched[parameter] |= layout.is_some();
        let Phase::Backward(backward) = &mut self.phase else { return None };
        let times = backward.count(parameter, time_us);
        self.overlap.note_arrival(&backward.overlap, parameter, times);
        let is_last = times >= self.expected[parameter];
        self.expected[parameter] = times.max(self.expected[parameter]);
        let put = is_last.then(|| backward.put(parameter, layout, true)).flatten();
        if backward.overlap.is_undecided() {
            self.actions.push_back(Action::AwaitForecasts);
        } else {
            backward.launch_due(&mut self.actions);
        }
        put
    }

    /// Where a gradient goes that [`Action::Read`] or [`Action::Flush`] has found.
    pub fn read(&mut self, parameter: usize, layout: Option<Layout>) -> Option<Put> {
        let (Phase::Backward(backward) | Phase::Flushing(backward)) = &mut self.phase else { return None };
        backward.put(parameter, layout, self.touched[parameter])
    }

    /// Notes that backward has made `count` collectives of its own on devices, before the gradient of `parameter`.
    pub fn note_collectives(&mut self, parameter: Option<usize>, count: u64) {
        if let Phase::Backward(backward) = &mut self.phase {
            backward.overlap.note_collectives(parameter, count);
        }
    }

    /// Backward has ended well. If no error follows, the results are complete once the actions have run out.
    pub fn end_backward(&mut self) -> Result<(), Misuse> {
        self.take_backward().map(|backward| self.flush(backward)).ok_or(Misuse::NoStep)
    }

    /// Backward has raised, if it had begun. The other ranks' step fails, unless [`Self::offer_to_skip`] follows.
    pub fn abandon(&mut self) {
        if let Some(backward) = self.take_backward() {
            self.withdraw(backward);
        }
    }

    /// This rank will take part in the next step with weight 0. After a step that it has abandoned, that fails unless
    /// the other ranks are making the step again.
    pub fn offer_to_skip(&mut self) {
        if matches!(self.phase, Phase::Abandoned) {
            self.act(Action::Skip, Phase::Skipping);
        }
    }

    /// This rank goes on without skipping, so that the others need not wait.
    pub fn decline_to_skip(&mut self) {
        if matches!(self.phase, Phase::Abandoned) {
            self.act(Action::DeclineToSkip, Phase::Idle);
        }
    }
}

/// What the trainer and the runtime ask.
impl StepMachine {
    /// The next thing to do, if there is one.
    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// Whether there is one.
    pub fn has_actions(&self) -> bool {
        !self.actions.is_empty()
    }

    /// The number of steps that have begun.
    pub fn next_step(&self) -> u64 {
        self.next_step
    }

    /// The options of the step whose backward is running.
    pub fn options(&self) -> Option<StepOptions> {
        self.backward().map(|backward| backward.options)
    }

    /// Whether this step wants [`Self::note_collectives`] for each gradient, and not only at the end of backward.
    pub fn counts_collectives(&self) -> bool {
        self.backward().is_some_and(|backward| backward.overlap.counts_collectives())
    }

    /// Who owns the gradient of `parameter` in the step that has just begun. `is_cleared` says whether it has none now.
    pub fn owner_of<E>(
        &self,
        parameter: usize,
        usage: GradientUse,
        is_cleared: impl FnOnce() -> Result<bool, E>,
    ) -> Result<Owner, E> {
        let (declared, Some(backward)) = (&self.known().parameters[parameter], self.backward()) else {
            return Ok(Owner::Trainer);
        };
        let is_in_place = backward.plan.place_of(parameter).is_some_and(|(index, _)| {
            let is_dense = backward.plan.buckets[index].layout == Layout::Dense;
            (self.job.in_place && is_dense && !backward.plan.is_copied(parameter))
                || self.in_place_buckets.binary_search_by_key(&index, |bucket| bucket.index).is_ok()
        });
        let place = Place {
            bytes: declared.bytes(),
            mean_bytes: self.mean_bytes,
            is_on_cpu: declared.device == Device::Cpu,
            wants_views: self.job.in_place,
            is_in_place,
            is_held: backward.holds(parameter),
        };
        ownership::owner(&place, usage, is_cleared)
    }

    /// The parameters that have had a gradient since the last step that ended well.
    pub fn unreduced(&self) -> Vec<usize> {
        (0..self.touched.len()).filter(|&at| self.touched[at]).collect()
    }

    /// When each gradient came in the last backward that ended well.
    pub fn arrivals(&self) -> &Arc<[Option<Arrival>]> {
        &self.arrivals
    }

    /// The buckets on devices for which the next step needs the trainer's memory. It is the same list until they change.
    pub fn in_place_buckets(&self) -> &Arc<[InPlaceBucket]> {
        &self.in_place_buckets
    }

    /// When and how the ranks' counts of forwards first differed, if they have.
    pub fn forwards_parted(&self) -> Option<&str> {
        self.forwards.parting()
    }

    /// The parameters, and what the steps have shown about them.
    pub fn known(&self) -> &Observations {
        &self.swaps.known
    }

    /// The latest plan.
    pub fn spec(&self) -> &PlanSpec {
        &self.swaps.spec
    }

    /// Its version; none before the first.
    pub fn plan_version(&self) -> Option<u64> {
        self.swaps.version
    }

    fn backward(&self) -> Option<&Backward> {
        if let Phase::Backward(backward) = &self.phase { Some(backward) } else { None }
    }
}

/// The transitions.
impl StepMachine {
    /// Takes the outcome of the last action.
    pub fn handle(&mut self, event: Event) -> Result<()> {
        match (std::mem::take(&mut self.phase), event) {
            (phase, Event::Failed { on_all_ranks }) => self.fail(phase, on_all_ranks),
            (Phase::Opening { backward, is_repeat: true }, Event::Done) => self.flush(backward),
            (Phase::Opening { backward, .. }, Event::Done) => self.phase = Phase::Backward(backward),
            (Phase::Backward(mut backward), Event::Forecasts(offers)) => {
                backward.overlap.note_offers(offers);
                backward.launch_due(&mut self.actions);
                self.phase = Phase::Backward(backward);
            }
            (Phase::Flushing(backward), Event::Done) if backward.overlap.awaits_offers() => {
                self.act(Action::AwaitForecasts, Phase::AwaitingForecasts { backward, has_raised: false });
            }
            (Phase::Flushing(backward), Event::Done) => self.close(backward, false),
            (Phase::AwaitingForecasts { mut backward, has_raised }, Event::Forecasts(offers)) => {
                backward.overlap.note_offers(offers);
                self.close(backward, has_raised);
            }
            (Phase::Closing(backward), Event::Closed(reports)) => self.judge(&backward, &reports),
            (Phase::Voting { options, .. }, Event::Voted(true)) => {
                self.open(options, Forecast { gives_way: true, ..Forecast::default() }, true);
            }
            (Phase::Voting { ranks, .. }, Event::Voted(false)) => return Err(self.abandoned_on(ranks)),
            (Phase::Skipping, Event::Voted(true)) => {}
            (Phase::Skipping, Event::Voted(false)) => return Err(self.abandoned_on(vec![self.job.rank])),
            (Phase::Settling(tail, Some(error)), Event::Settled { .. }) => {
                self.end(&tail);
                return Err(error);
            }
            (Phase::Settling(mut tail, None), Event::Settled { reduced, fault }) => {
                reduced.iter().for_each(|parameter| _ = tail.dropped.remove(parameter));
                tail.leftovers.extend(&tail.dropped);
                let has_work = !tail.leftovers.is_empty() || tail.options.is_hooked;
                return self.go_on(tail, fault, has_work);
            }
            (Phase::Surveying(tail), Event::Surveyed(all)) => self.learn(tail, &all),
            (Phase::Reducing(tail), Event::TailEnded(fault)) => return self.go_on(tail, fault, false),
            (phase, Event::Swap(event)) => match self.swaps.handle(event)? {
                Some(next) => self.swap(next, phase),
                None => self.swapped(phase),
            },
            (phase, _) => self.phase = phase,
        }
        Ok(())
    }

    fn act(&mut self, action: Action, next: Phase) {
        self.actions.push_back(action);
        self.phase = next;
    }

    fn swap(&mut self, action: SwapAction, next: Phase) {
        self.act(Action::Swap(action), next);
    }

    fn take_backward(&mut self) -> Option<Box<Backward>> {
        match std::mem::take(&mut self.phase) {
            Phase::Backward(backward) => return Some(backward),
            other => self.phase = other,
        }
        None
    }

    fn abandoned_on(&self, ranks: Vec<usize>) -> Error {
        Error::Abandoned { step: self.next_step - 1, ranks }
    }

    fn open(&mut self, options: StepOptions, forecast: Forecast, is_repeat: bool) {
        let (step, parameters) = (self.next_step, self.touched.len());
        self.next_step += 1;
        let plan = if options.is_hooked { Arc::default() } else { Arc::clone(&self.plan) };
        let overlap = self.overlap.begin(self.job.ranks, parameters, forecast);
        self.actions.push_back(Action::Open { step, options, plan: Arc::clone(&plan) });
        self.actions.extend(overlap.offer().map(Action::OfferForecast));
        // So that their buckets do not wait for the end of backward.
        let is_ahead = |&at: &usize| plan.bucket_of(at).is_some_and(|bucket| bucket.launch == Launch::Ahead);
        let skipped: Vec<usize> = overlap.skipped().iter().copied().filter(is_ahead).collect();
        self.actions.extend((!skipped.is_empty()).then_some(Action::Read(skipped)));
        let (in_place, unit_weight) = (&self.in_place_buckets[..], self.unit_weight.get());
        let start = Start { step, options, overlap, plan, in_place, unit_weight, parameters };
        self.phase = Phase::Opening { backward: Backward::new(self.job, start).into(), is_repeat };
    }

    fn flush(&mut self, backward: Box<Backward>) {
        self.act(Action::Flush(backward.missing()), Phase::Flushing(backward));
    }

    fn withdraw(&mut self, mut backward: Box<Backward>) {
        backward.withhold();
        self.actions.push_back(Action::Withdraw);
        if backward.overlap.is_undecided() {
            self.act(Action::AwaitForecasts, Phase::AwaitingForecasts { backward, has_raised: true });
        } else {
            self.close(backward, true);
        }
    }

    /// A rank whose backward raised still goes through the step's collectives, with nothing in them.
    fn close(&mut self, mut backward: Box<Backward>, has_raised: bool) {
        let (open, forwards) = (backward.launch_rest(&mut self.actions), self.forwards.take());
        if has_raised {
            let report = Report { abandoned: true, ..Report::default() };
            return self.act(Action::Abandon { open, report, may_skip: self.can_repeat() }, Phase::Abandoned);
        }
        self.arrivals = backward.arrivals().into();
        self.swaps.totals.add(&self.arrivals);
        let forwards = (!backward.options.is_idle()).then_some(forwards);
        let report = Report { in_place: self.job.in_place, forwards, ..backward.report(&self.touched) };
        self.act(Action::Close { open, report }, Phase::Closing(backward));
    }

    fn can_repeat(&self) -> bool {
        self.job.may_skip && !self.job.in_place
    }

    /// Draws from the reports what all ranks do.
    fn judge(&mut self, backward: &Backward, reports: &[Report]) {
        let (step, options, unit) = (backward.step, backward.options, self.unit_weight);
        let ranks: Vec<usize> = (0..reports.len()).filter(|&rank| reports[rank].abandoned).collect();
        if !ranks.is_empty() {
            return self.act(Action::Vote { is_willing: self.can_repeat() }, Phase::Voting { options, ranks });
        }
        let shares = Shares::of(reports.iter().map(|report| report.weight));
        let misweighted = if unit.suits_f16(shares) { Vec::new() } else { backward.plan.in_f16_on_devices().collect() };
        let in_place = if options.is_hooked { &[][..] } else { &self.in_place_buckets };
        let leftovers = report::leftovers(step, reports, &self.known().parameters, in_place, misweighted);
        self.overlap.learn(reports.iter().map(|report| &report.order));
        self.forwards.compare(step, reports.iter().map(|report| report.forwards));
        self.unit_weight.follow(shares);
        if self.unit_weight.has_weights() != unit.has_weights() {
            self.choose_in_place_buckets();
        }
        let tail = Tail {
            options,
            shares,
            plan_version: self.plan_version().unwrap_or(0),
            waiting: report::waiting(reports),
            leftovers: leftovers.iter().flatten().copied().collect(),
            dropped: reports.iter().flat_map(|report| &report.dropped).copied().collect::<BTreeSet<_>>(),
            used: Vec::new(),
            is_whole_step: false,
        };
        let results = backward.ahead_results(reports, shares, unit.get());
        self.act(Action::Settle(results), Phase::Settling(tail.into(), leftovers.err()));
    }

    /// The tail goes round once if it `has_work`, and once more if a guest has failed.
    fn go_on(&mut self, mut tail: Box<Tail>, fault: Option<GuestFault>, has_work: bool) -> Result<()> {
        match fault {
            Some(fault) if self.plan.buckets.iter().any(|bucket| bucket.recipe.custom == Some(Fallback::Raise)) => {
                self.actions.push_back(Action::RecordRaised(fault.record.clone()));
                self.end(&tail);
                return Err(Error::GuestFailed(fault.record));
            }
            Some(GuestFault { record, parameters }) => {
                tail.leftovers.extend(parameters);
                let first = self.swaps.request(self.next_step, PlanRequest::WithoutReduction(record));
                self.swap(first, Phase::FallingBack(tail));
            }
            None if has_work => self.act(tail.survey(&self.touched), Phase::Surveying(tail)),
            None => {
                self.touched.fill(false);
                self.actions.push_back(Action::Record { plan_version: tail.plan_version });
                self.end(&tail);
            }
        }
        Ok(())
    }

    /// A new parameter, or a newly dense one, brings a new plan.
    fn learn(&mut self, mut tail: Box<Tail>, survey: &[Vec<Option<(bool, Layout)>>]) {
        tail.note_survey(survey);
        let (is_first, is_hooked) = (self.known().is_provisional(), tail.options.is_hooked);
        tail.is_whole_step = is_first || is_hooked;
        let learnt = tail.used.iter().filter(|&&(parameter, layout)| self.swaps.known.learn(parameter, layout)).count();
        // A hook's results may depend on its buckets, so it gets those that the policy gives without timings.
        let must_untune = is_hooked && self.spec().is_tuned;
        if learnt > 0 || must_untune {
            let first =
                self.swaps.replan(self.next_step, self.arrivals.to_vec(), is_hooked && !is_first && !must_untune);
            self.swap(first, Phase::Replanning(tail));
        } else {
            self.reduce(tail);
        }
    }

    fn reduce(&mut self, tail: Box<Tail>) {
        if tail.options.is_hooked {
            self.actions.push_back(Action::RunHook(tail.hook_buckets(&self.plan, self.job.ranks)));
        } else {
            let buckets = tail.buckets(&self.plan, &self.known().parameters, self.job.ranks);
            self.actions.extend(buckets.into_iter().map(Action::Reduce));
        }
        self.act(Action::EndTail { is_whole_step: tail.is_whole_step }, Phase::Reducing(tail));
    }

    fn swapped(&mut self, phase: Phase) {
        if std::mem::replace(&mut self.adopted_version, self.swaps.version) != self.swaps.version {
            self.plan = Arc::new(self.swaps.plan());
            self.choose_in_place_buckets();
            self.actions.push_back(Action::Adopt(Arc::clone(&self.plan)));
        }
        match phase {
            Phase::FallingBack(tail) => self.act(tail.survey(&self.touched), Phase::Surveying(tail)),
            Phase::Replanning(mut tail) => {
                // If no bucket has run yet, the step is timed as if it ran under the plan that it leads to.
                if tail.is_whole_step {
                    self.actions.push_back(Action::Announce);
                    tail.plan_version = self.plan_version().unwrap_or(0);
                }
                self.reduce(tail);
            }
            _ => self.actions.push_back(Action::Announce),
        }
    }

    /// A waiting swap is taken up after a step that failed on all ranks too, since it may be what mends that.
    fn end(&mut self, tail: &Tail) {
        self.actions.push_back(Action::Announce);
        if let Some(waiting) = tail.waiting.clone() {
            let first = self.swaps.take_up(self.next_step, waiting);
            self.swap(first, Phase::Swapping);
        }
    }

    fn fail(&mut self, phase: Phase, on_all_ranks: bool) {
        match phase {
            // The trainer abandons a backward that raises, and the close shows a launch that failed.
            Phase::Backward(_) | Phase::AwaitingForecasts { .. } | Phase::Abandoned => self.phase = phase,
            Phase::Flushing(backward) => self.withdraw(backward),
            // The other ranks have heard nothing of this step, so this rank can still begin it.
            Phase::Opening { backward, .. } => {
                self.actions.clear();
                self.next_step = backward.step;
            }
            Phase::Idle | Phase::Closing(_) | Phase::Voting { .. } | Phase::Skipping => self.actions.clear(),
            Phase::Settling(tail, _) | Phase::Surveying(tail) | Phase::Reducing(tail) if on_all_ranks => {
                self.actions.clear();
                self.end(&tail);
            }
            _ => self.actions = [Action::GiveUp].into(),
        }
    }

    fn choose_in_place_buckets(&mut self) {
        let has_weights = self.unit_weight.has_weights();
        let chosen = if self.job.in_place_on_devices { self.plan.in_place_buckets(has_weights) } else { Vec::new() };
        if *chosen != *self.in_place_buckets {
            self.in_place_buckets = chosen.into();
        }
    }
}
