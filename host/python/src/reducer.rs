//! The reducer as the package sees it.

use std::collections::BTreeMap;
use std::iter::repeat_n;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bucketline::adapter::collectives::ChannelQueue;
use bucketline::adapter::{
    self, Groups, Model, Moment, NonFinite, Outlets, Recorder, Role, Setup, StepOptions, Steps, start_dashboard,
};
use parking_lot::{Mutex, ReentrantMutex};
use pyo3::exceptions::{PyIndexError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;

use crate::arming::Arming;
use crate::device::Device;
use crate::errors::IntoException;
use crate::gradient_hook::{Backward, GradientHook, Shared, State, explained};
use crate::gradients::Slot;
use crate::hand_over::hand_over;
use crate::policies::{Policy, selection};
use crate::policy_state::{self, Saved};
use crate::store::Rendezvous;
use crate::tensor::Tensor;
use crate::trainer::TorchTrainer;
use crate::views::Views;
use crate::waiting::blocking;

const NO_TASK: i64 = -1;

/// The fields of the package's `NonFinite`.
pub type NonFiniteFields = (u64, Option<usize>, String, bool, String);

/// The fields of the package's `Settings`.
#[derive(FromPyObject)]
struct Settings {
    model_name: String,
    bucketing: Policy,
    reduction: Policy,
    dashboard: Option<String>,
    record: Option<PathBuf>,
    in_place: bool,
    retain_buffers: bool,
    on_nonfinite: String,
    groups: Option<Groups>,
}

/// The fields of the package's `Forecast`.
#[derive(Default, FromPyObject)]
struct Forecast {
    unreached: Vec<usize>,
    skips_unreached: bool,
    communicates: bool,
    gives_way: bool,
    count_collectives: Option<Py<PyAny>>,
}

/// The fields of the package's `Start`.
#[derive(FromPyObject)]
struct Start {
    weight: Option<f64>,
    counts: bool,
    hook: Option<Py<PyAny>>,
    hook_may_overlap: bool,
    loss_scale: Option<f32>,
    adds_to_last: bool,
    is_shared: bool,
    forecast: Option<Forecast>,
}

#[pyclass(frozen, module = "bucketline._native")]
pub struct Reducer {
    pub shared: Arc<Shared>,
    model: Model,
    retains_buffers: bool,
}

#[pymethods]
impl Reducer {
    #[new]
    fn new(
        py: Python<'_>,
        rendezvous: Rendezvous,
        arming: &Arming,
        slots: Vec<Slot>,
        devices: Vec<Device>,
        settings: Settings,
        on_task: Py<PyAny>,
    ) -> PyResult<Self> {
        let queue = ChannelQueue::new(rendezvous.connect(py, "model")?);
        let ordinals: Vec<usize> = devices.iter().map(|device| device.ordinal).collect();
        let parameters: Vec<_> = slots.iter().map(|slot| slot.parameter(&ordinals)).collect();
        let setup = Setup {
            parameters: parameters.clone(),
            ordinals,
            in_place: settings.in_place,
            frees_buffers: !settings.retain_buffers,
            acts_on_nonfinite: settings.on_nonfinite != "report",
            may_skip: true,
        };
        let choose = || {
            let record = |path| Recorder::create(path, &settings.model_name, parameters.iter().cloned());
            let dashboard = settings.dashboard.as_deref().map(start_dashboard).transpose()?;
            let recorder = settings.record.as_deref().map(record).transpose().map_err(|error| error.to_string())?;
            Ok((selection(Some(&settings.bucketing), Some(&settings.reduction))?, Outlets { dashboard, recorder }))
        };
        let (model, reducer) = blocking(py, || match &settings.groups {
            Some(groups) => adapter::start_between_replicas(queue, setup, groups),
            None => Model::start(&settings.model_name, queue, setup, choose),
        })?;
        let state = Mutex::new(State { reducer, backward: Backward::default(), views: Views::default() });
        let (id, arrivals, task) = (arming.id, ReentrantMutex::default(), NO_TASK.into());
        let shared = Arc::new(Shared { id, state, slots, devices, arrivals, task, on_task });
        Ok(Self { shared, model, retains_buffers: settings.retain_buffers })
    }

    /// The hook for a parameter. A gradient that it has already is taken to be this rank's own.
    fn hook(&self, index: usize, has_gradient: bool) -> PyResult<GradientHook> {
        self.shared.slots.get(index).ok_or_else(|| PyIndexError::new_err(index))?;
        if has_gradient {
            self.shared.state()?.reducer.touch(index);
        }
        Ok(GradientHook { shared: Arc::downgrade(&self.shared), index })
    }

    fn begin(&self, py: Python<'_>, start: Start) -> PyResult<()> {
        let Start { weight, counts, hook, hook_may_overlap, loss_scale, adds_to_last, is_shared, forecast } = start;
        let is_hooked = hook.is_some();
        let (slots, streams) = (&self.shared.slots, self.shared.streams(py)?);
        let Forecast { unreached, skips_unreached, communicates, gives_way, count_collectives } =
            forecast.unwrap_or_default();
        let options = StepOptions {
            role: weight.map_or(Role::Joined { counts }, Role::Trains),
            is_hooked,
            hook_may_overlap,
            loss_scale,
            adds_to_last,
        };
        let mut state = self.shared.state()?;
        let State { reducer, backward, views } = &mut *state;
        *backward = Backward { is_shared, count_collectives, hook, ..Backward::default() };
        let memories =
            if is_hooked { Vec::new() } else { views.provide(py, reducer.machine().in_place_buckets(), slots)? };
        let hook = backward.hook.as_ref();
        let trainer = &mut TorchTrainer { slots: Some(slots), views, snapshot: is_shared, hook, streams, memories };
        let forecast = adapter::Forecast { unreached, skips_unreached, communicates, gives_way };
        reducer.begin(options, forecast, trainer).map_err(|error| error.into_exception(py))?;
        state.prepare(py, slots)
    }

    fn abandon(&self, py: Python<'_>) -> PyResult<()> {
        let Backward { hook, .. } = std::mem::take(&mut self.shared.state()?.backward);
        self.shared
            .blocking(py, |reducer| reducer.abandon(&mut TorchTrainer::for_hook(hook.as_ref(), &Views::default())))
    }

    /// Ends the step and hands the results over. Returns the steps that have been found not to be finite.
    fn finish(&self, py: Python<'_>) -> PyResult<Vec<NonFiniteFields>> {
        let (slots, streams) = (&self.shared.slots, self.shared.streams(py)?);
        let mut state = self.shared.state()?;
        state.note_collectives(py, None)?;
        let State { reducer, backward, views } = &mut *state;
        let (backward, is_idle) =
            (std::mem::take(backward), reducer.machine().options().is_some_and(|it| it.is_idle()));
        let mut trainer = TorchTrainer {
            slots: (!is_idle).then_some(slots),
            views,
            snapshot: false,
            hook: backward.hook.as_ref(),
            streams,
            memories: Vec::new(),
        };
        let results = blocking(py, || reducer.finish(&mut trainer)).map_err(|error| explained(py, error, reducer))?;
        hand_over(py, slots, &backward.owners, views, self.model.gpus(), results)?;
        reducer
            .take_additions()
            .into_iter()
            .try_for_each(|(at, values)| policy_state::add_to_gradient(py, &slots[at], values))?;
        if !self.retains_buffers {
            *views = Views::default();
        }
        Ok(reducer
            .take_nonfinite()
            .into_iter()
            .map(|found| (found.step, found.rank, found.parameter, found.is_scaled, found.text))
            .collect())
    }

    /// A forward begins that may be differentiated, and whose backward may be `synchronised`.
    fn begin_forward(&self, py: Python<'_>, synchronised: bool) -> PyResult<()> {
        self.shared.state()?.reducer.begin_forward(synchronised).map_err(|error| error.into_exception(py))
    }

    /// Shows the weights to the check of the replicas, after an optimizer's step or else before a forward.
    fn sample_weights(&self, py: Python<'_>, is_after_optimizer: bool) {
        // Any optimizer calls this, even one on another thread in the middle of a step.
        let Some(mut state) = self.shared.state.try_lock() else { return };
        let moment = if is_after_optimizer { Moment::AfterOptimizer } else { Moment::BeforeForward };
        let wanted = state.reducer.wanted_weights(moment);
        if !wanted.is_empty() {
            let runs = || wanted.chunk_by(usize::eq);
            let held: Vec<_> = runs().map(|run| self.shared.slots[run[0]].weights(py)).collect();
            let views = held.iter().map(|held| held.as_ref().map(|(dtype, held)| (*dtype, held.view())));
            let weights: Vec<_> = views.zip(runs()).flat_map(|(view, run)| repeat_n(view, run.len())).collect();
            state.reducer.sample(moment, &weights);
        }
    }

    fn offer_to_skip(&self, py: Python<'_>) -> PyResult<()> {
        self.shared.blocking(py, Steps::offer_to_skip)
    }

    fn note_unseen_collectives(&self, count: u64) -> PyResult<()> {
        self.shared.state().map(|mut state| state.reducer.note_unseen_collectives(count.try_into().unwrap_or(u32::MAX)))
    }

    fn publish_nonfinite(&self, found: NonFiniteFields, is_dropped: bool) -> PyResult<()> {
        let (step, rank, parameter, is_scaled, text) = found;
        let found = NonFinite { step, rank, parameter, is_scaled, text };
        self.shared.state().map(|state| state.reducer.publish_nonfinite(&found, is_dropped))
    }

    fn publish_warning(&self, step: u64, rank: usize, text: String) -> PyResult<()> {
        self.shared.state().map(|state| state.reducer.publish_warning(step, rank, text))
    }

    fn freeze_plan(&self) -> PyResult<()> {
        self.shared.state().map(|state| state.reducer.freeze_plan())
    }

    fn note_skipped(&self) -> PyResult<()> {
        self.shared.state().map(|mut state| state.reducer.note_skipped())
    }

    fn undo_policy_state(&self) -> PyResult<()> {
        self.shared.state().map(|mut state| state.reducer.undo_policy_state())
    }

    fn has_policy_state(&self) -> PyResult<bool> {
        self.shared.state().map(|state| state.reducer.has_policy_state())
    }

    fn policy_state<'py>(&self, py: Python<'py>) -> PyResult<BTreeMap<String, Saved<Bound<'py, PyAny>>>> {
        let saved = self.shared.blocking(py, |reducer| reducer.policy_state())?;
        saved.into_iter().map(|(name, state)| Ok((name, policy_state::to_tensors(py, state)?))).collect()
    }

    fn load_policy_state(&self, saved: BTreeMap<String, Saved<Tensor>>) -> PyResult<()> {
        let saved = saved.into_iter().map(|(name, state)| Ok((name, policy_state::from_tensors(state)?)));
        let loaded = self.shared.state()?.reducer.load_policy_state(saved.collect::<PyResult<_>>()?);
        loaded.map_err(|misfit| PyValueError::new_err(misfit.to_string()))
    }

    fn set_policy(&self, py: Python<'_>, bucketing: Option<Policy>, reduction: Option<Policy>) -> PyResult<()> {
        self.shared.blocking(py, |reducer| reducer.set_policy(|| selection(bucketing.as_ref(), reduction.as_ref())))
    }

    fn check_same(&self, py: Python<'_>, what: &str, entries: Vec<(String, String)>) -> PyResult<()> {
        self.shared.blocking(py, |reducer| reducer.check_same(what, entries))
    }

    fn gather(&self, py: Python<'_>, what: &str, message: String) -> PyResult<Vec<String>> {
        self.shared.blocking(py, |reducer| reducer.gather(what, message))
    }

    fn unreduced(&self) -> PyResult<Vec<usize>> {
        self.shared.state().map(|state| state.reducer.machine().unreduced())
    }

    fn unplanned(&self) -> PyResult<Vec<usize>> {
        self.shared.state().map(|state| state.reducer.machine().unplanned())
    }

    fn broadcast(&self, py: Python<'_>, what: &str, root: usize, mut tensors: Vec<Tensor>) -> PyResult<()> {
        let mut buffers: Vec<_> = tensors.iter_mut().map(Tensor::as_mut_slice).collect();
        self.shared.blocking(py, |reducer| reducer.broadcast(what, root, &mut buffers))
    }

    /// The same for tensors on the device of that `number`.
    fn broadcast_on_device(
        &self,
        py: Python<'_>,
        what: &str,
        root: usize,
        number: usize,
        tensors: Vec<Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        let slices =
            self.shared.devices.get(number).ok_or_else(|| PyIndexError::new_err(number))?.plain_list(&tensors)?;
        self.shared.blocking(py, |reducer| reducer.broadcast_on_device(what, root, number, &slices))
    }

    /// How many collectives this model has made on the CPU, once those that are queued are done.
    fn count_exchanges(&self, py: Python<'_>) -> PyResult<u64> {
        blocking(py, || self.model.queue().run(|channel| Ok(channel.collectives())))
    }

    #[getter]
    fn plan_version(&self) -> u64 {
        self.model.monitor().plan().version
    }

    fn plan_json(&self) -> PyResult<String> {
        serde_json::to_string(&self.model.monitor().plan()).map_err(|error| PyRuntimeError::new_err(error.to_string()))
    }

    fn steps_json(&self, last: usize) -> PyResult<String> {
        serde_json::to_string(&self.model.monitor().steps(last))
            .map_err(|error| PyRuntimeError::new_err(error.to_string()))
    }

    fn summary_json(&self, py: Python<'_>) -> String {
        py.detach(|| adapter::summary_json(self.model.monitor()))
    }

    /// Tells the dashboard and the record that the job cannot go on.
    fn note_failure(&self, cause: String) {
        let health = self.model.monitor().health();
        // A lost rank is the deeper cause.
        if health.failure().is_none() {
            health.fail(cause);
        }
    }

    #[getter]
    fn record_path(&self) -> Option<&Path> {
        self.model.record_path()
    }

    #[getter]
    fn dashboard_url(&self) -> Option<&str> {
        self.model.dashboard_url()
    }

    fn shut_down(&self, py: Python<'_>) -> PyResult<()> {
        self.shared.state.try_lock().iter_mut().for_each(|state| _ = state.reducer.decline_to_skip());
        py.detach(|| self.model.shut_down());
        // What the record could not write is logged.
        self.model.record_path().map_or(Ok(()), |_| crate::logs::forward(py))
    }
}
