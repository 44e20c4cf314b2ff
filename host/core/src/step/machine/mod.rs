//! The state machine of a step.

mod transitions;

use std::collections::VecDeque;
use std::sync::Arc;

use super::actions::{Action, Put};
use super::backward::Backward;
use super::options::{Forecast, Job, StepOptions};
use super::overlap::Overlap;
use super::tail::Tail;
use super::weights::UnitWeight;
use crate::checks::Forwards;
use crate::ownership::{self, Place};
use crate::plan::{Arrival, InPlaceBucket, Observations, Plan, PlanSpec};
use crate::swap::SwapMachine;
use crate::{Device, Error, GradientUse, Layout, Misuse, Owner, Parameter, PlanRequest, Result};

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
        backward.hooks.iter_mut().for_each(|hooks| hooks.note_arrival(parameter, is_last));
        if backward.is_undecided(false) {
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

    /// The parameters that no step has needed a bucket for.
    pub fn unplanned(&self) -> Vec<usize> {
        (0..self.touched.len()).filter(|&at| self.plan.place_of(at).is_none()).collect()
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
