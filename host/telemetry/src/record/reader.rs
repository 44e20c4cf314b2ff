//! A record that is open for viewing.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fs::File;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bucketline_core::{JobRecord, LogRecord, PlanRecord, StepRecord, SwapRecord};
use serde_json::{Value, json};

use super::format::Line;
use super::index::{Index, Mark};
use super::lines::{self, Lines};
use crate::analysis::{Incidents, SUMMARY_STEPS, Status, Tick};
use crate::archive::{Archive, Window};
use crate::error::{Cause, RecordError};
use crate::policy_history::PolicyHistory;
use crate::totals::{Counters, Totals};

const MAX_PLANS_KEPT: usize = 1 << 20;

struct PlanMark {
    offset: u64,
    last_step: Option<u64>,
}

/// A run record as it was when it was opened. Plans and steps stay in the file until they are asked for.
pub struct Record {
    path: PathBuf,
    file: File,
    model: String,
    job: Option<Arc<JobRecord>>,
    latest_plan: Arc<PlanRecord>,
    policies: PolicyHistory,
    is_closed: bool,
    failure: Option<String>,
    last_tick: Option<Tick>,
    steps: Option<RangeInclusive<u64>>,
    index: Index,
    plans: BTreeMap<u64, PlanMark>,
    counters: Counters,
}

impl Record {
    /// Reads all of the file once.
    pub fn open(path: &Path) -> Result<Self, RecordError> {
        Self::scan(path).map_err(|cause| RecordError { path: path.into(), cause })
    }

    /// The recorded model's name.
    pub fn model(&self) -> &str {
        &self.model
    }

    /// Whether the run closed the file. It has not if it was killed, or is still running.
    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Why its job could not go on, if the run saw that.
    pub fn failure(&self) -> Option<&str> {
        self.failure.as_deref()
    }

    fn scan(path: &Path) -> Result<Self, Cause> {
        let file = lines::open(path)?;
        let (header, mut lines) = Lines::from_the_start(&file)?;
        let mut record = Self {
            path: path.into(),
            file: file.try_clone()?,
            model: header.model,
            job: None,
            latest_plan: Arc::default(),
            policies: PolicyHistory::default(),
            is_closed: false,
            failure: None,
            last_tick: None,
            steps: None,
            index: Index::new(),
            plans: BTreeMap::new(),
            counters: Counters::default(),
        };
        while let Some(line) = lines.next()? {
            record.note(line, &lines)?;
        }
        if record.plans.is_empty() { Err(Cause::NoPlan) } else { Ok(record) }
    }

    fn note(&mut self, line: Line, lines: &Lines) -> Result<(), Cause> {
        match line {
            Line::BucketlineRecord(_) => return Err(Cause::SecondRecord(lines.number)),
            Line::Step(step) => return self.note_step(&step.into(), lines),
            Line::Plan(plan) => {
                self.plans.entry(plan.version).or_insert(PlanMark { offset: lines.offset, last_step: None });
                if self.plans.len() > MAX_PLANS_KEPT {
                    self.plans.pop_first();
                }
                self.latest_plan = plan;
            }
            Line::Job(job) => self.job = Some(job),
            Line::Incident(incident) => self.counters.add_incident(&incident),
            Line::Swap(swap) => self.policies.add_swap(swap),
            Line::Log(line) => self.policies.add_line(line),
            Line::Fault(fault) => {
                self.counters.totals.faults += 1;
                self.policies.add_fault(fault);
            }
            Line::Skipped { step } => self.counters.add_skip(step),
            Line::Lost { .. } => {}
            Line::Failure { cause } => self.failure = Some(cause),
            Line::End {} => self.is_closed = true,
        }
        Ok(())
    }

    fn note_step(&mut self, step: &StepRecord, lines: &Lines) -> Result<(), Cause> {
        if let Some(previous) = self.steps.as_ref().map(RangeInclusive::end).filter(|&&last| last >= step.step) {
            return Err(lines.damage(format!("step {} comes after step {previous}", step.step)));
        }
        self.steps = Some(self.steps.as_ref().map_or(step.step, |steps| *steps.start())..=step.step);
        if let Some(plan) = self.plans.get_mut(&step.plan_version) {
            plan.last_step = Some(step.step);
        }
        let tick = Tick::of(step, self.last_tick.as_ref());
        self.last_tick = Some(tick);
        self.counters.add_tick(&tick);
        self.index.add(Mark { offset: lines.offset, timings: step.timing_count(), tick });
        Ok(())
    }

    /// What `keep` makes of each step in `window`, counting only the bucket timings that it says it holds.
    fn read<T>(
        &self,
        window: Window,
        max_timings: usize,
        mut keep: impl FnMut(StepRecord) -> (T, usize),
    ) -> Result<Vec<T>, Cause> {
        let until = self.steps.as_ref().map_or(0, |steps| window.until.min(*steps.end()));
        let Some(offset) = self.index.offset_before(window, max_timings) else { return Ok(Vec::new()) };
        let (mut lines, mut kept, mut timings) = (Lines::at(&self.file, offset), VecDeque::new(), 0);
        loop {
            let Line::Step(step) = lines.next()?.ok_or(Cause::Changed)? else { continue };
            let step = StepRecord::from(step);
            let number = step.step;
            if number <= until {
                let (item, count) = keep(step);
                kept.push_back((item, count));
                timings += count;
            }
            while kept.len() > window.last || (timings > max_timings && kept.len() > 1) {
                timings -= kept.pop_front().map_or(0, |(_, count)| count);
            }
            if number >= until {
                return Ok(kept.into_iter().map(|(item, _)| item).collect());
            }
        }
    }

    fn read_ticks(&self, window: Window) -> Result<Vec<Tick>, Cause> {
        let mut previous = None;
        let tick = |step: StepRecord| {
            let tick = Tick::of(&step, previous.as_ref());
            previous = Some(tick);
            (tick, 0)
        };
        // One more, since a tick needs the one before it.
        let mut ticks = self.read(Window { last: window.last.saturating_add(1), ..window }, usize::MAX, tick)?;
        Ok(ticks.split_off(ticks.len().saturating_sub(window.last)))
    }

    /// All was well when it was opened, so damage means a change.
    fn read_error(&self, cause: Cause) -> RecordError {
        let cause = if matches!(cause, Cause::Read(_)) { cause } else { Cause::Changed };
        RecordError { path: self.path.clone(), cause }
    }
}

impl Archive for Record {
    fn latest_plan(&self) -> Arc<PlanRecord> {
        Arc::clone(&self.latest_plan)
    }

    fn plan(&self, version: u64) -> Result<Option<Arc<PlanRecord>>, RecordError> {
        let Some(mark) = self.plans.get(&version) else { return Ok(None) };
        match Lines::at(&self.file, mark.offset).next() {
            Ok(Some(Line::Plan(plan))) => Ok(Some(plan)),
            other => Err(self.read_error(other.err().unwrap_or(Cause::Changed))),
        }
    }

    fn steps(&self, window: Window, max_timings: usize) -> Result<Vec<Arc<StepRecord>>, RecordError> {
        let whole = |step: StepRecord| {
            let timings = step.timing_count();
            (Arc::new(step), timings)
        };
        self.read(window, max_timings, whole).map_err(|cause| self.read_error(cause))
    }

    fn ticks(&self, window: Window) -> Result<Vec<Tick>, RecordError> {
        let ticks = match self.index.exactly(window, usize::MAX) {
            Some(marks) => marks.iter().map(|mark| mark.tick).collect(),
            None => self.read_ticks(window).map_err(|cause| self.read_error(cause))?,
        };
        Ok(ticks.iter().map(|tick| self.counters.with_skip(tick)).collect())
    }

    fn ticks_under(&self, plan_version: u64, until: u64) -> Result<Vec<Tick>, RecordError> {
        let Some(last_step) = self.plans.get(&plan_version).and_then(|plan| plan.last_step) else {
            return Ok(Vec::new());
        };
        let mut ticks = self.ticks(Window { last: SUMMARY_STEPS, until: until.min(last_step) })?;
        ticks.retain(|tick| tick.plan_version == plan_version);
        Ok(ticks)
    }

    fn kept_steps(&self) -> Option<RangeInclusive<u64>> {
        self.steps.clone()
    }

    fn swaps(&self) -> Vec<Arc<SwapRecord>> {
        self.policies.swaps()
    }

    fn log(&self) -> Vec<Arc<LogRecord>> {
        self.policies.log()
    }

    fn totals(&self) -> Totals {
        self.counters.totals
    }

    fn job(&self) -> Option<Arc<JobRecord>> {
        self.job.clone()
    }

    fn incidents(&self) -> Incidents {
        self.counters.incidents.clone()
    }

    fn status(&self) -> Status {
        Status::of(Vec::new(), None, self.failure.clone(), self.policies.fault())
    }
}

/// A JSON list of the recorded model's parameters, with the layouts that its first step showed.
pub fn recorded_parameters(path: &Path) -> Result<Value, RecordError> {
    let read = || {
        let file = lines::open(path)?;
        let (mut header, mut lines) = Lines::from_the_start(&file)?;
        let mut layouts = HashMap::new();
        while let Some(line) = lines.next()?.filter(|line| !matches!(line, Line::Step(_))) {
            let Line::Plan(plan) = line else { continue };
            for bucket in &plan.buckets {
                layouts.extend(bucket.parameters.iter().map(|name| (name.clone(), bucket.layout)));
            }
        }
        // Frozen parameters are in no plan.
        header.parameters.retain(|parameter| layouts.is_empty() || layouts.contains_key(&parameter.name));
        for parameter in &mut header.parameters {
            parameter.layout = layouts.get(&parameter.name).copied().unwrap_or(parameter.layout);
        }
        Ok(json!(header.parameters))
    };
    read().map_err(|cause| RecordError { path: path.into(), cause })
}
