//! How a step goes from one phase to the next.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Phase, StepMachine};
use crate::plan::Launch;
use crate::step::actions::{Action, Event, GuestFault, Offer};
use crate::step::backward::{Backward, Start};
use crate::step::hooks::EarlyHooks;
use crate::step::options::{Forecast, StepOptions};
use crate::step::report::{self, Report};
use crate::step::tail::Tail;
use crate::{Error, Fallback, Layout, PlanRequest, Result, Shares, SwapAction};

impl StepMachine {
    /// Takes the outcome of the last action.
    pub fn handle(&mut self, event: Event) -> Result<()> {
        match (std::mem::take(&mut self.phase), event) {
            (phase, Event::Failed { on_all_ranks }) => self.fail(phase, on_all_ranks),
            (Phase::Opening { backward, is_repeat: true }, Event::Done) => self.flush(backward),
            (Phase::Opening { backward, .. }, Event::Done) => self.phase = Phase::Backward(backward),
            (Phase::Backward(mut backward), Event::Forecasts(offers)) => {
                backward.note_offers(offers);
                backward.launch_due(&mut self.actions);
                self.phase = Phase::Backward(backward);
            }
            (Phase::Flushing(backward), Event::Done) if backward.awaits_offers() => {
                self.act(Action::AwaitForecasts, Phase::AwaitingForecasts { backward, has_raised: false });
            }
            (Phase::Flushing(backward), Event::Done) => self.close(backward, false),
            (Phase::AwaitingForecasts { mut backward, has_raised }, Event::Forecasts(offers)) => {
                backward.note_offers(offers);
                self.close(backward, has_raised);
            }
            (Phase::Closing(backward), Event::Closed(reports)) => self.judge(&backward, &reports),
            (Phase::Voting { options, .. }, Event::Voted(true)) => {
                let options = StepOptions { hook_may_overlap: false, ..options };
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

    pub(super) fn act(&mut self, action: Action, next: Phase) {
        self.actions.push_back(action);
        self.phase = next;
    }

    pub(super) fn swap(&mut self, action: SwapAction, next: Phase) {
        self.act(Action::Swap(action), next);
    }

    pub(super) fn take_backward(&mut self) -> Option<Box<Backward>> {
        match std::mem::take(&mut self.phase) {
            Phase::Backward(backward) => return Some(backward),
            other => self.phase = other,
        }
        None
    }

    fn abandoned_on(&self, ranks: Vec<usize>) -> Error {
        Error::Abandoned { step: self.next_step - 1, ranks }
    }

    pub(super) fn open(&mut self, options: StepOptions, forecast: Forecast, is_repeat: bool) {
        let (step, parameters) = (self.next_step, self.touched.len());
        self.next_step += 1;
        let plan = if options.is_hooked { Arc::default() } else { Arc::clone(&self.plan) };
        let overlap = self.overlap.begin(self.job.ranks, parameters, forecast);
        self.actions.push_back(Action::Open { step, options, plan: Arc::clone(&plan) });
        // Otherwise the hook's buckets are about to change.
        let is_settled = options.is_hooked && !self.known().is_provisional() && !self.spec().is_tuned;
        let (hooks, unreached) = (is_settled.then(|| EarlyHooks::of(&self.plan)).flatten(), overlap.offer());
        if hooks.is_some() || unreached.is_some() {
            let weight_for_hook = options.hook_may_overlap.then(|| options.weight());
            self.actions.push_back(Action::OfferForecast(Offer { unreached: unreached.flatten(), weight_for_hook }));
        }
        let hooks = hooks.filter(|_| options.hook_may_overlap);
        // So that their buckets do not wait for the end of backward.
        let is_ahead = |&at: &usize| plan.bucket_of(at).is_some_and(|bucket| bucket.launch == Launch::Ahead);
        let skipped: Vec<usize> = overlap.skipped().iter().copied().filter(is_ahead).collect();
        self.actions.extend((!skipped.is_empty()).then_some(Action::Read(skipped)));
        let (in_place, unit_weight) = (&self.in_place_buckets[..], self.unit_weight.get());
        let start = Start { step, options, overlap, plan, hooks, in_place, unit_weight, parameters };
        self.phase = Phase::Opening { backward: Backward::new(self.job, start).into(), is_repeat };
    }

    pub(super) fn flush(&mut self, backward: Box<Backward>) {
        self.act(Action::Flush(backward.missing()), Phase::Flushing(backward));
    }

    pub(super) fn withdraw(&mut self, mut backward: Box<Backward>) {
        backward.withhold();
        self.actions.push_back(Action::Withdraw);
        if backward.is_undecided(true) {
            self.act(Action::AwaitForecasts, Phase::AwaitingForecasts { backward, has_raised: true });
        } else {
            self.close(backward, true);
        }
    }

    /// A rank whose backward raised still goes through the step's collectives, with nothing in them.
    fn close(&mut self, mut backward: Box<Backward>, has_raised: bool) {
        backward.start_remaining_hooks(has_raised, &mut self.actions);
        let (open, forwards) = (backward.launch_rest(&mut self.actions), self.forwards.take());
        if has_raised {
            let report = Report { abandoned: true, ..Report::default() };
            self.actions.extend(backward.hooks.is_some().then_some(Action::DropHooks));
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
            self.actions.extend(backward.hooks.is_some().then_some(Action::DropHooks));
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
        let stale = reports.iter().flat_map(|report| &report.stale_for_hook).copied().collect();
        let tail = Tail {
            options,
            shares,
            plan_version: self.plan_version().unwrap_or(0),
            waiting: report::waiting(reports),
            leftovers: leftovers.iter().flatten().copied().collect(),
            dropped: reports.iter().flat_map(|report| &report.dropped).copied().collect::<BTreeSet<_>>(),
            used: Vec::new(),
            started: backward.hooks.as_ref().map(|hooks| hooks.results(&stale)).unwrap_or_default(),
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
        // Such a step has not taken the hook's results, and the user's next collective must not race with them.
        self.actions.extend((!tail.started.is_empty()).then_some(Action::DropHooks));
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
