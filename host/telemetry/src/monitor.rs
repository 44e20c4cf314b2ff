//! A model's plan and recent timings, shared with whoever watches the job.

use std::sync::Arc;

use bucketline_core::{JobRecord, LogRecord, PlanRecord, StepRecord, SwapRecord};
use parking_lot::Mutex;

use crate::analysis::Tick;
use crate::archive::Archive;
use crate::event::Event;
use crate::health::JobHealth;
use crate::recent::Recent;

type Listener = Box<dyn Fn(&Event, Option<Tick>) + Send>;

/// A model's plan and recent timings. Reading it never waits for a step.
pub struct Monitor {
    recent: Arc<Recent>,
    listeners: Mutex<Vec<Listener>>,
}

impl Monitor {
    /// A monitor of a model that starts under `plan`.
    pub fn new(plan: PlanRecord) -> Self {
        Self { recent: Arc::new(Recent::new(plan)), listeners: Mutex::default() }
    }

    /// Says where and when the job runs. Only the first call counts.
    pub fn describe_job(&self, job: JobRecord) {
        self.recent.job.get_or_init(|| Arc::new(job));
    }

    /// The plan that holds now.
    pub fn plan(&self) -> Arc<PlanRecord> {
        self.recent.latest_plan()
    }

    /// Up to `last` of the most recent steps, oldest first.
    pub fn steps(&self, last: usize) -> Vec<Arc<StepRecord>> {
        self.recent.last_steps(last)
    }

    /// The history of swaps, oldest first.
    pub fn swaps(&self) -> Vec<Arc<SwapRecord>> {
        self.recent.swaps()
    }

    /// The guests' most recent lines, oldest first.
    pub fn log(&self) -> Vec<Arc<LogRecord>> {
        self.recent.log()
    }

    /// All that the monitor keeps. Holding it does not keep the monitor alive.
    pub fn archive(&self) -> Arc<dyn Archive> {
        self.recent.clone()
    }

    /// Where the model's ranks are, and whether its job has failed.
    pub fn health(&self) -> &Arc<JobHealth> {
        &self.recent.health
    }

    /// Calls `listener` for every later event, with the tick of a step, and drops it with the monitor. It runs on the
    /// training thread under the monitor's lock, so it must neither block nor call the monitor.
    pub fn listen(&self, listener: impl Fn(&Event, Option<Tick>) + Send + 'static) {
        self.listeners.lock().push(Box::new(listener));
    }

    /// Records `event` and tells the listeners.
    pub fn publish(&self, event: Event) {
        // Held throughout, so that listeners get the events in the order in which they were recorded.
        let listeners = self.listeners.lock();
        let tick = self.recent.add(&event);
        listeners.iter().for_each(|listener| listener(&event, tick));
    }
}
