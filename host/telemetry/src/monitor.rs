//! A model's plan and recent timings, shared with whoever watches the job.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;

use bucketline_core::{FaultRecord, LogRecord, MAX_SWAPS_KEPT, PlanRecord, StepRecord, SwapRecord};

/// The most steps that a monitor keeps.
const MAX_STEPS_KEPT: usize = 1024;
/// The most bucket timings kept over all steps and ranks (80 MiB), so that a large job keeps fewer steps.
const MAX_TIMINGS_KEPT: usize = 1 << 20;
const MAX_LOG_LINES_KEPT: usize = 256;

/// Something that happened to a model.
#[derive(Clone, Debug)]
pub enum Event {
    /// A new plan holds. It comes before the first step that runs under it.
    Plan(Arc<PlanRecord>),
    /// A step ended. With buckets on a CUDA device this comes a step or more late, and so maybe after a newer plan.
    Step(Arc<StepRecord>),
    /// An entry of the history is new, or has changed its state.
    Swap(Arc<SwapRecord>),
    /// The optimizer did not take the step of this number, as a loss scaler found an overflow.
    Skipped(u64),
    /// A policy failed.
    Fault(Arc<FaultRecord>),
    /// A guest wrote a line.
    Log(Arc<LogRecord>),
}

type Listener = Box<dyn Fn(&Event) + Send>;

/// A model's plan and recent timings. Reading it never waits for a step.
pub struct Monitor {
    state: Mutex<State>,
}

struct State {
    plan: Arc<PlanRecord>,
    steps: VecDeque<Arc<StepRecord>>,
    timings_kept: usize,
    swaps: BTreeMap<u64, Arc<SwapRecord>>,
    log: VecDeque<Arc<LogRecord>>,
    listeners: Vec<Listener>,
}

impl Monitor {
    /// A monitor of a model that starts under `plan`.
    pub fn new(plan: PlanRecord) -> Self {
        let state = State {
            plan: Arc::new(plan),
            steps: VecDeque::new(),
            timings_kept: 0,
            swaps: BTreeMap::new(),
            log: VecDeque::new(),
            listeners: Vec::new(),
        };
        Self { state: Mutex::new(state) }
    }

    /// The plan that holds now.
    pub fn plan(&self) -> Arc<PlanRecord> {
        Arc::clone(&self.state.lock().plan)
    }

    /// Up to `last` of the most recent steps, oldest first.
    pub fn steps(&self, last: usize) -> Vec<Arc<StepRecord>> {
        let steps = &self.state.lock().steps;
        steps.range(steps.len().saturating_sub(last)..).cloned().collect()
    }

    /// The history of swaps, oldest first.
    pub fn swaps(&self) -> Vec<Arc<SwapRecord>> {
        self.state.lock().swaps.values().cloned().collect()
    }

    /// The guests' most recent lines, oldest first.
    pub fn log(&self) -> Vec<Arc<LogRecord>> {
        self.state.lock().log.iter().cloned().collect()
    }

    /// Calls `listener` for every later event, and drops it with the monitor. It runs on the training thread under
    /// the monitor's lock, so it must neither block nor call the monitor.
    pub fn listen(&self, listener: impl Fn(&Event) + Send + 'static) {
        self.state.lock().listeners.push(Box::new(listener));
    }

    /// Records `event` and tells the listeners.
    pub fn publish(&self, event: Event) {
        let mut state = self.state.lock();
        state.listeners.iter().for_each(|listener| listener(&event));
        match event {
            Event::Plan(plan) => state.plan = plan,
            Event::Step(step) => state.keep(step),
            Event::Swap(swap) => {
                state.swaps.insert(swap.id, swap);
                if state.swaps.len() > MAX_SWAPS_KEPT {
                    state.swaps.pop_first();
                }
            }
            // The history has it, in the swap that follows from it.
            Event::Fault(_) | Event::Skipped(_) => {}
            Event::Log(line) => {
                if state.log.len() == MAX_LOG_LINES_KEPT {
                    state.log.pop_front();
                }
                state.log.push_back(line);
            }
        }
    }
}

impl State {
    fn keep(&mut self, step: Arc<StepRecord>) {
        self.timings_kept += step.timing_count();
        while (self.steps.len() >= MAX_STEPS_KEPT || self.timings_kept > MAX_TIMINGS_KEPT)
            && let Some(oldest) = self.steps.pop_front()
        {
            self.timings_kept -= oldest.timing_count();
        }
        self.steps.push_back(step);
    }
}
