//! A model in a job: its connection to the other ranks, and what rank 0 shows of it.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bucketline_collectives::ChannelQueue;
use bucketline_core::Steering;
use bucketline_cuda::{Gpu, Shutdown};
use bucketline_dashboard::Dashboard;
use bucketline_runtime::{Reducer, Result, Selection, Setup};
use bucketline_telemetry::{Monitor, Recorder};

use crate::dashboards::enrol_model;
use crate::policy::library;

/// How long a rank that is leaving lets the others hear of a step that it has just abandoned.
const PARTING_GRACE: Duration = Duration::from_secs(2);

/// Where rank 0 shows a model.
#[derive(Default)]
pub struct Outlets {
    /// The process's dashboard, if the model is to be on it.
    pub dashboard: Option<Arc<Dashboard>>,
    /// Its run record.
    pub recorder: Option<Recorder>,
}

/// What any thread can do with a model, also while another is in one of its steps.
pub struct Model {
    queue: Arc<ChannelQueue>,
    gpus: Vec<Arc<Gpu>>,
    monitor: Arc<Monitor>,
    recorder: Option<Recorder>,
    dashboard_url: Option<String>,
}

impl Model {
    /// A collective call, on a `queue` of the model's own. Only rank 0 calls `choose`, whose failure is an error on every
    /// rank. Also returns what makes the model's steps.
    pub fn start(
        name: &str,
        queue: ChannelQueue,
        setup: Setup,
        choose: impl FnOnce() -> Result<(Selection, Outlets), String>,
    ) -> Result<(Self, Reducer)> {
        let (queue, mut opened) = (Arc::new(queue), Outlets::default());
        let reducer = Reducer::new(Arc::clone(&queue), setup, library(), || {
            let selection;
            (selection, opened) = choose()?;
            Ok(selection)
        })?;
        let shown = Self::show(name, queue, reducer.monitor(), opened, reducer.steering().as_ref())?;
        Ok((Self { gpus: reducer.gpus(), ..shown }, reducer))
    }

    /// Gives a model its number, and rank 0's `outlets` what its `monitor` sees.
    pub(crate) fn show(
        name: &str,
        queue: Arc<ChannelQueue>,
        monitor: &Arc<Monitor>,
        Outlets { dashboard, recorder }: Outlets,
        steering: Option<&Arc<dyn Steering>>,
    ) -> Result<Self> {
        let observer = queue.run(|channel| Ok(channel.observer()))?;
        recorder.iter().for_each(|recorder| recorder.follow(monitor));
        let dashboard_url = enrol_model(dashboard.as_deref(), name, monitor, observer, steering);
        Ok(Self { queue, gpus: Vec::new(), monitor: Arc::clone(monitor), recorder, dashboard_url })
    }

    /// For a `reducer` that does a part of another model's work, and so has no number of its own.
    pub(crate) fn hidden(queue: Arc<ChannelQueue>, reducer: &Reducer) -> Self {
        let (gpus, monitor) = (reducer.gpus(), Arc::clone(reducer.monitor()));
        Self { queue, gpus, monitor, recorder: None, dashboard_url: None }
    }

    /// Its channel, for an adapter's own exchanges between steps.
    pub fn queue(&self) -> &ChannelQueue {
        &self.queue
    }

    /// Its CUDA devices, in the order of their numbers.
    pub fn gpus(&self) -> &[Arc<Gpu>] {
        &self.gpus
    }

    /// Its plan and timings.
    pub fn monitor(&self) -> &Monitor {
        &self.monitor
    }

    /// On rank 0, the address of the dashboard's page with its token, if the model is on it.
    pub fn dashboard_url(&self) -> Option<&str> {
        self.dashboard_url.as_deref()
    }

    /// On rank 0, where the run record is, if there is one.
    pub fn record_path(&self) -> Option<&Path> {
        self.recorder.as_ref().map(Recorder::path)
    }

    /// Leaves the job, and completes the record.
    pub fn shut_down(&self) {
        self.gpus.iter().for_each(|gpu| gpu.shut_down(Shutdown::Alone));
        self.queue.shut_down(PARTING_GRACE);
        self.recorder.iter().for_each(Recorder::close);
    }
}
