//! A sharded model as the package sees it.

use std::path::{Path, PathBuf};

use bucketline::adapter::collectives::ChannelQueue;
use bucketline::adapter::{
    self, DType, Device, Layout, Model, NonFinite, Outlets, Parameter, Recorder, Sharded, ShardedSetup,
};
use parking_lot::{Mutex, MutexGuard};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use serde::Serialize;

use crate::gradient_hook::State;
use crate::policies::Policy;
use crate::reducer::{NonFiniteFields, Reducer};
use crate::store::Rendezvous;
use crate::tensor::dtype_of;
use crate::waiting::blocking;

/// The fields of the package's `Whole`.
#[derive(FromPyObject)]
struct Whole {
    name: String,
    shape: Vec<usize>,
    #[pyo3(from_py_with = dtype_of)]
    dtype: DType,
    trainable: bool,
}

/// The fields of the package's `ShardedSettings`.
#[derive(FromPyObject)]
struct Settings {
    model_name: String,
    reduction: Option<Policy>,
    dashboard: Option<String>,
    record: Option<PathBuf>,
    uses_cuda: bool,
}

/// The fields of the package's `GroupTimes`.
#[derive(FromPyObject)]
struct GroupTimes {
    first_us: u64,
    ready_us: u64,
    overlapped_from_us: Option<u64>,
    reduction_us: u64,
    bytes_sent: u64,
    gather_us: u64,
    bytes_gathered: u64,
    norm: Option<f32>,
}

/// The fields of the package's `StepTimes`.
#[derive(FromPyObject)]
struct StepTimes {
    step: u64,
    loss_scale: Option<f32>,
    interval_us: Option<u64>,
    wait_before_us: u64,
    backward_us: u64,
    waits_us: u64,
    first_nonfinite: Option<usize>,
    groups: Vec<GroupTimes>,
}

impl From<StepTimes> for adapter::StepTimes {
    fn from(times: StepTimes) -> Self {
        let group = |times: GroupTimes| adapter::GroupTimes {
            first_us: times.first_us,
            ready_us: times.ready_us,
            overlapped_from_us: times.overlapped_from_us,
            reduction_us: times.reduction_us,
            bytes_sent: times.bytes_sent,
            gather_us: times.gather_us,
            bytes_gathered: times.bytes_gathered,
            norm: times.norm,
        };
        let StepTimes { step, loss_scale, interval_us, wait_before_us, backward_us, waits_us, first_nonfinite, groups } =
            times;
        let groups = groups.into_iter().map(group).collect();
        Self { step, loss_scale, interval_us, wait_before_us, backward_us, waits_us, first_nonfinite, groups }
    }
}

/// The reducer between replicas, or why there is none.
#[derive(FromPyObject)]
enum Leg {
    Reducer(Py<Reducer>),
    Missing(String),
}

impl Leg {
    fn with<T>(&self, call: impl FnOnce(adapter::Leg<'_>) -> PyResult<T>) -> PyResult<T> {
        match self {
            Self::Reducer(reducer) => {
                let mut state: MutexGuard<'_, State> = reducer.get().shared.state()?;
                call(Ok(&mut state.reducer))
            }
            Self::Missing(cause) => call(Err(cause)),
        }
    }
}

fn to_json(value: &impl Serialize) -> PyResult<String> {
    serde_json::to_string(value).map_err(|error| PyRuntimeError::new_err(error.to_string()))
}

#[pyclass(frozen, module = "bucketline._native")]
pub struct ShardedModel {
    model: Model,
    sharded: Mutex<Sharded>,
    leg: Leg,
}

impl ShardedModel {
    fn sharded(&self) -> PyResult<MutexGuard<'_, Sharded>> {
        self.sharded.try_lock().ok_or_else(|| PyRuntimeError::new_err("this model is ending a step on another thread"))
    }
}

#[pymethods]
impl ShardedModel {
    #[new]
    fn new(
        py: Python<'_>,
        rendezvous: Rendezvous,
        parameters: Vec<Whole>,
        groups: adapter::Groups,
        leg: Leg,
        leads: bool,
        settings: Settings,
    ) -> PyResult<Self> {
        let queue = ChannelQueue::new(rendezvous.connect(py, "model")?);
        let (device, layout) = (Device::Cpu, Layout::Dense);
        let declare =
            |Whole { name, shape, dtype, trainable }| Parameter { name, shape, dtype, device, layout, trainable };
        let parameters = Vec::from_iter(parameters.into_iter().map(declare));
        let setup = ShardedSetup { parameters: parameters.clone(), groups, leads, uses_cuda: settings.uses_cuda };
        let choose = settings.reduction.as_ref().map(|policy| || policy.select());
        let open = || {
            let record = |path| Recorder::create(path, &settings.model_name, parameters);
            let dashboard = settings.dashboard.as_deref().map(adapter::start_dashboard).transpose()?;
            let recorder = settings.record.as_deref().map(record).transpose().map_err(|error| error.to_string())?;
            Ok(Outlets { dashboard, recorder })
        };
        let (model, sharded) =
            leg.with(|leg| blocking(py, || Sharded::start(&settings.model_name, queue, setup, leg, choose, open)))?;
        Ok(Self { model, sharded: sharded.into(), leg })
    }

    /// Returns the steps that have been found not to be finite.
    fn end_step(&self, py: Python<'_>, times: Vec<StepTimes>) -> PyResult<Vec<NonFiniteFields>> {
        let (sharded, times) = (&mut *self.sharded()?, Vec::from_iter(times.into_iter().map(Into::into)));
        let found = self.leg.with(|leg| blocking(py, || sharded.end_step(leg.ok(), &times)))?;
        Ok(found
            .into_iter()
            .map(|found| (found.step, found.rank, found.parameter, found.is_scaled, found.text))
            .collect())
    }

    fn set_policy(&self, py: Python<'_>, reduction: Policy) -> PyResult<()> {
        let sharded = &mut *self.sharded()?;
        self.leg.with(|leg| blocking(py, || sharded.set_policy(leg, || reduction.select())))
    }

    fn note_skipped(&self, step: u64) -> PyResult<()> {
        self.sharded().map(|sharded| sharded.note_skipped(step))
    }

    fn publish_nonfinite(&self, found: NonFiniteFields, is_dropped: bool) -> PyResult<()> {
        let (step, rank, parameter, is_scaled, text) = found;
        let found = NonFinite { step, rank, parameter, is_scaled, text };
        self.sharded().map(|sharded| sharded.publish_nonfinite(&found, is_dropped))
    }

    fn publish_warning(&self, step: u64, rank: usize, text: String) -> PyResult<()> {
        self.sharded().map(|sharded| sharded.publish_warning(step, rank, text))
    }

    fn plan_json(&self) -> PyResult<String> {
        to_json(&self.model.monitor().plan())
    }

    fn steps_json(&self, last: usize) -> PyResult<String> {
        to_json(&self.model.monitor().steps(last))
    }

    fn summary_json(&self, py: Python<'_>) -> String {
        py.detach(|| adapter::summary_json(self.model.monitor()))
    }

    #[getter]
    fn record_path(&self) -> Option<&Path> {
        self.model.record_path()
    }

    #[getter]
    fn dashboard_url(&self) -> Option<&str> {
        self.model.dashboard_url()
    }

    /// With a `failure`, the dashboard and the record are first told that the job could not go on.
    fn shut_down(&self, py: Python<'_>, failure: Option<String>) -> PyResult<()> {
        let health = self.model.monitor().health();
        failure.filter(|_| health.failure().is_none()).into_iter().for_each(|cause| health.fail(cause));
        py.detach(|| self.model.shut_down());
        crate::logs::forward(py)
    }
}
