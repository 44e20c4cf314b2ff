//! A live model's recent past: whole steps, and ticks and plans that reach further back.

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use bucketline_core::{JobRecord, LogRecord, PlanRecord, StepRecord, SwapRecord};
use parking_lot::Mutex;

use crate::analysis::{Incidents, Pause, SUMMARY_STEPS, Status, Tick};
use crate::archive::{Archive, MAX_TICKS, Window};
use crate::error::RecordError;
use crate::event::Event;
use crate::health::JobHealth;
use crate::policy_history::PolicyHistory;
use crate::totals::{Counters, Totals};

const MAX_STEPS_KEPT: usize = 1024;
/// The most bucket timings kept over all steps and ranks (about 100 MiB), so that a large job keeps fewer steps.
const MAX_TIMINGS_KEPT: usize = 1 << 20;
const MAX_PLANS_KEPT: usize = 64;

/// The training thread takes the lock, so nothing but copying is done under it.
pub(crate) struct Recent {
    state: Mutex<State>,
    pub(crate) health: Arc<JobHealth>,
    pub(crate) job: OnceLock<Arc<JobRecord>>,
}

#[derive(Default)]
struct State {
    plan: Arc<PlanRecord>,
    steps: VecDeque<Arc<StepRecord>>,
    timings_kept: usize,
    ticks: VecDeque<Tick>,
    last_step_at: Option<Instant>,
    /// Each with its last ticks, so that "before" can be compared with "after" however long after.
    plans: BTreeMap<u64, (Arc<PlanRecord>, VecDeque<Tick>)>,
    policies: PolicyHistory,
    counters: Counters,
}

impl Recent {
    pub(crate) fn new(plan: PlanRecord) -> Self {
        let mut state = State::default();
        state.add_plan(&Arc::new(plan));
        Self { state: Mutex::new(state), health: Arc::default(), job: OnceLock::new() }
    }

    /// Returns a step's tick.
    pub(crate) fn add(&self, event: &Event) -> Option<Tick> {
        let mut state = self.state.lock();
        match event {
            Event::Step(step) => return Some(state.add_step(step)),
            Event::Plan(plan) => state.add_plan(plan),
            Event::Skipped(step) => state.counters.add_skip(*step),
            Event::Incident(incident) => state.counters.add_incident(incident),
            Event::Fault(fault) => {
                state.counters.totals.faults += 1;
                state.policies.add_fault(Arc::clone(fault));
            }
            Event::Swap(swap) => {
                state.counters.totals.swap_events += 1;
                state.policies.add_swap(Arc::clone(swap));
            }
            Event::Log(line) => {
                state.counters.totals.log_events += 1;
                state.policies.add_line(Arc::clone(line));
            }
        }
        None
    }

    pub(crate) fn last_steps(&self, last: usize) -> Vec<Arc<StepRecord>> {
        let steps = &self.state.lock().steps;
        steps.range(steps.len().saturating_sub(last)..).cloned().collect()
    }
}

impl State {
    fn add_plan(&mut self, plan: &Arc<PlanRecord>) {
        self.plan = Arc::clone(plan);
        self.plans.entry(plan.version).or_default().0 = Arc::clone(plan);
        if self.plans.len() > MAX_PLANS_KEPT {
            self.plans.pop_first();
        }
    }

    fn add_step(&mut self, step: &Arc<StepRecord>) -> Tick {
        self.timings_kept += step.timing_count();
        while (self.steps.len() >= MAX_STEPS_KEPT || self.timings_kept > MAX_TIMINGS_KEPT)
            && let Some(oldest) = self.steps.pop_front()
        {
            self.timings_kept -= oldest.timing_count();
        }
        self.steps.push_back(Arc::clone(step));

        self.last_step_at = Some(Instant::now());
        let tick = Tick::of(step, self.ticks.back());
        let keep = |ticks: &mut VecDeque<Tick>, most| {
            if ticks.len() == most {
                ticks.pop_front();
            }
            ticks.push_back(tick);
        };
        keep(&mut self.ticks, MAX_TICKS);
        if let Some((_, ticks)) = self.plans.get_mut(&tick.plan_version) {
            keep(ticks, SUMMARY_STEPS);
        }
        self.counters.add_tick(&tick);
        self.counters.with_skip(&tick)
    }

    fn last<'a>(&self, ticks: impl DoubleEndedIterator<Item = &'a Tick>, window: Window) -> Vec<Tick> {
        let newest_first = ticks.rev().filter(|tick| tick.step <= window.until).take(window.last);
        let mut ticks = Vec::from_iter(newest_first.map(|tick| self.counters.with_skip(tick)));
        ticks.reverse();
        ticks
    }
}

impl Archive for Recent {
    fn latest_plan(&self) -> Arc<PlanRecord> {
        Arc::clone(&self.state.lock().plan)
    }

    fn plan(&self, version: u64) -> Result<Option<Arc<PlanRecord>>, RecordError> {
        Ok(self.state.lock().plans.get(&version).map(|(plan, _)| Arc::clone(plan)))
    }

    fn steps(&self, window: Window, max_timings: usize) -> Result<Vec<Arc<StepRecord>>, RecordError> {
        Ok(window.of(&self.last_steps(usize::MAX), max_timings, |step| (step.step, step.timing_count())).to_vec())
    }

    fn ticks(&self, window: Window) -> Result<Vec<Tick>, RecordError> {
        let state = self.state.lock();
        Ok(state.last(state.ticks.iter(), window))
    }

    fn ticks_under(&self, plan_version: u64, until: u64) -> Result<Vec<Tick>, RecordError> {
        let (state, window) = (self.state.lock(), Window { last: SUMMARY_STEPS, until });
        Ok(match state.plans.get(&plan_version) {
            Some((_, ticks)) if ticks.back().is_none_or(|last| last.step <= until) => state.last(ticks.iter(), window),
            _ => state.last(state.ticks.iter().filter(|tick| tick.plan_version == plan_version), window),
        })
    }

    fn kept_steps(&self) -> Option<RangeInclusive<u64>> {
        let steps = &self.state.lock().steps;
        Some(steps.front()?.step..=steps.back()?.step)
    }

    fn swaps(&self) -> Vec<Arc<SwapRecord>> {
        self.state.lock().policies.swaps()
    }

    fn log(&self) -> Vec<Arc<LogRecord>> {
        self.state.lock().policies.log()
    }

    fn totals(&self) -> Totals {
        self.state.lock().counters.totals
    }

    fn job(&self) -> Option<Arc<JobRecord>> {
        self.job.get().cloned()
    }

    fn incidents(&self) -> Incidents {
        self.state.lock().counters.incidents.clone()
    }

    fn status(&self) -> Status {
        let (pause, fault) = {
            let state = self.state.lock();
            let steps_us = state.ticks.iter().filter_map(|tick| tick.step_us).collect();
            let pause = state.last_step_at.map(|at| Pause { age_us: at.elapsed().as_micros() as u64, steps_us });
            (pause, state.policies.fault())
        };
        let (ranks, failure) = self.health.look();
        Status::of(ranks, pause, failure, fault)
    }
}
