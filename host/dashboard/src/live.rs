//! A live model's past: its monitor's steps, and ticks and plans that reach further back.

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;
use std::sync::Arc;

use bucketline_core::{PlanRecord, StepRecord};
use bucketline_telemetry::{Event, Monitor};
use parking_lot::Mutex;

use crate::analysis::{SUMMARY_STEPS, Tick};
use crate::archive::{Archive, MAX_TICKS, Tally, Totals, Window};
use crate::refusal::Refusal;

const MAX_PLANS_KEPT: usize = 64;

#[derive(Default)]
pub(crate) struct Past {
    ticks: VecDeque<Tick>,
    /// Each with its last ticks, so that "before" can be compared with "after" however long after.
    plans: BTreeMap<u64, (Arc<PlanRecord>, VecDeque<Tick>)>,
    tally: Tally,
}

impl Past {
    /// Returns a step's tick.
    pub(crate) fn note(&mut self, event: &Event) -> Option<Tick> {
        match event {
            Event::Step(step) => return Some(self.note_step(step)),
            Event::Plan(plan) => {
                self.plans.entry(plan.version).or_default().0 = Arc::clone(plan);
                if self.plans.len() > MAX_PLANS_KEPT {
                    self.plans.pop_first();
                }
            }
            Event::Skipped(step) => self.tally.skip(*step),
            Event::Fault(_) => self.tally.totals.faults += 1,
            Event::Swap(_) | Event::Log(_) => {}
        }
        None
    }

    fn note_step(&mut self, step: &StepRecord) -> Tick {
        let tick = Tick::of(step);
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
        self.tally.add(&tick);
        self.tally.marked(&tick)
    }

    fn last<'a>(&self, ticks: impl DoubleEndedIterator<Item = &'a Tick>, window: Window) -> Vec<Tick> {
        let newest_first = ticks.rev().filter(|tick| tick.step <= window.until).take(window.last);
        let mut ticks = Vec::from_iter(newest_first.map(|tick| self.tally.marked(tick)));
        ticks.reverse();
        ticks
    }
}

/// The training thread takes both locks, so nothing but copying is done under them.
pub(crate) struct Live {
    pub(crate) monitor: Arc<Monitor>,
    pub(crate) past: Arc<Mutex<Past>>,
}

impl Archive for Live {
    fn plan(&self, version: u64) -> Result<Option<Arc<PlanRecord>>, Refusal> {
        Ok(self.past.lock().plans.get(&version).map(|(plan, _)| Arc::clone(plan)))
    }

    fn steps(&self, window: Window, max_timings: usize) -> Result<Vec<Arc<StepRecord>>, Refusal> {
        Ok(window.of(&self.monitor.steps(usize::MAX), max_timings, |step| (step.step, step.timing_count())).to_vec())
    }

    fn ticks(&self, window: Window) -> Result<Vec<Tick>, Refusal> {
        let past = self.past.lock();
        Ok(past.last(past.ticks.iter(), window))
    }

    fn ticks_under(&self, plan_version: u64, until: u64) -> Result<Vec<Tick>, Refusal> {
        let (past, window) = (self.past.lock(), Window { last: SUMMARY_STEPS, until });
        Ok(match past.plans.get(&plan_version) {
            Some((_, ticks)) if ticks.back().is_none_or(|last| last.step <= until) => past.last(ticks.iter(), window),
            _ => past.last(past.ticks.iter().filter(|tick| tick.plan_version == plan_version), window),
        })
    }

    fn kept_steps(&self) -> Option<RangeInclusive<u64>> {
        let steps = self.monitor.steps(usize::MAX);
        Some(steps.first()?.step..=steps.last()?.step)
    }

    fn totals(&self) -> Totals {
        self.past.lock().tally.totals
    }
}
