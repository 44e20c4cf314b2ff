//! The reducer as the package sees it.

use std::iter::repeat_n;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bucketline::internal::collectives::ChannelQueue;
use bucketline::internal::cuda::{Gpu, Leaving};
use bucketline::internal::reducer::{self, Buffers, Hook, Moment, Monitor, Setup, StepOptions};
use bucketline::internal::{Recorder, enrol_model, library, start_dashboard};
use parking_lot::{Mutex, ReentrantMutex};
use pyo3::exceptions::{PyIndexError, PyRuntimeError};
use pyo3::prelude::*;

use crate::device::Device;
use crate::errors::IntoException;
use crate::gradient_hook::{GradientHook, Shared, State, explained};
use crate::gradients::Slot;
use crate::hand_over::hand_over;
use crate::handling;
use crate::model_gradients::{ModelGradients, PythonHook};
use crate::policies::{Policy, selection};
use crate::store::Rendezvous;
use crate::tensor::Tensor;
use crate::views::Views;
use crate::waiting::{PARTING_GRACE, blocking};

const NO_TASK: i64 = -1;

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
}

/// The fields of the package's `Forecast`.
#[derive(Default, FromPyObject)]
struct Forecast {
    unreached: Vec<usize>,
    /// Whether a bucket may be launched without waiting for those.
    skips_unreached: bool,
    communicates: bool,
    gives_way: bool,
    count_collectives: Option<Py<PyAny>>,
}

#[pyclass(frozen, module = "bucketline._native")]
pub struct Reducer {
    shared: Arc<Shared>,
    queue: Arc<ChannelQueue>,
    gpus: Vec<Arc<Gpu>>,
    monitor: Arc<Monitor>,
    recorder: Option<Recorder>,
    #[pyo3(get)]
    dashboard_url: Option<String>,
}

#[pymethods]
impl Reducer {
    #[new]
    fn new(
        py: Python<'_>,
        meeting: Rendezvous,
        slots: Vec<Slot>,
        devices: Vec<Device>,
        settings: Settings,
        on_task: Py<PyAny>,
    ) -> PyResult<Self> {
        let queue = Arc::new(ChannelQueue::new(meeting.connect(py, "model")?));
        let ordinals: Vec<usize> = devices.iter().map(|device| device.ordinal).collect();
        let parameters: Vec<_> = slots.iter().map(|slot| slot.parameter(&ordinals)).collect();
        let buffers = Buffers { in_place: settings.in_place, retained: settings.retain_buffers };
        let (mut dashboard, mut recorder) = (None, None);
        let record = |path| Recorder::create(path, &settings.model_name, parameters.iter().cloned());
        let acts_on_nonfinite = settings.on_nonfinite != "report";
        let setup = Setup { parameters: parameters.clone(), buffers, ordinals, acts_on_nonfinite, may_skip: true };
        // What only rank 0 does goes here, so that its failure is raised on every rank.
        let set_up = || {
            dashboard = settings.dashboard.as_deref().map(start_dashboard).transpose()?;
            recorder = settings.record.as_deref().map(record).transpose().map_err(|error| error.to_string())?;
            selection(Some(&settings.bucketing), Some(&settings.reduction))
        };
        let reducer = blocking(py, || reducer::Reducer::new(Arc::clone(&queue), setup, library(), set_up))?;
        let (monitor, gpus) = (Arc::clone(reducer.monitor()), reducer.gpus().to_vec());
        recorder.iter().for_each(|recorder| recorder.follow(&monitor));
        let dashboard_url = enrol_model(dashboard.as_deref(), &settings.model_name, &reducer);
        let state = Mutex::new(State {
            reducer,
            handlings: Vec::new(),
            views: Views::default(),
            has_no_weight: false,
            count_collectives: None,
        });
        Ok(Self {
            dashboard_url,
            shared: Arc::new(Shared {
                state,
                slots,
                devices,
                arrivals: ReentrantMutex::default(),
                in_place: settings.in_place,
                retain_buffers: settings.retain_buffers,
                has_rival: false.into(),
                armed: false.into(),
                task: NO_TASK.into(),
                on_task,
            }),
            queue,
            gpus,
            monitor,
            recorder,
        })
    }

    /// The hook for a parameter. A gradient that it has already is taken to be this rank's own.
    fn hook(&self, index: usize, has_gradient: bool) -> PyResult<GradientHook> {
        self.shared.slots.get(index).ok_or_else(|| PyIndexError::new_err(index))?;
        if has_gradient {
            self.shared.state()?.reducer.touch(index);
        }
        Ok(GradientHook { shared: Arc::downgrade(&self.shared), index })
    }

    fn set_armed(&self, armed: bool) {
        self.shared.armed.store(armed, Relaxed);
        self.shared.task.store(NO_TASK, Relaxed);
    }

    fn begin(
        &self,
        py: Python<'_>,
        weight: f64,
        hooked: bool,
        loss_scale: Option<f32>,
        is_shared: bool,
        forecast: Option<Forecast>,
    ) -> PyResult<()> {
        let Shared { slots, in_place, has_rival, .. } = &*self.shared;
        has_rival.store(is_shared, Relaxed);
        let streams = &self.shared.streams(py)?;
        let State { reducer, handlings, views, has_no_weight, count_collectives } = &mut *self.shared.state()?;
        handlings.clear();
        *has_no_weight = weight == 0.0;
        let Forecast { unreached, skips_unreached, communicates, gives_way, count_collectives: count } =
            forecast.unwrap_or_default();
        *count_collectives = count;
        let forecast = reducer::Forecast { unreached: &unreached, communicates, gives_way };
        let memories = &if hooked { Vec::new() } else { views.provide(py, reducer.in_place_buckets(), slots)? };
        let options = StepOptions { weight, hooked, loss_scale, streams, memories, forecast };
        reducer.begin(options).map_err(|error| error.into_exception(py))?;
        if skips_unreached {
            let mut gradients = ModelGradients { slots: Some(slots), views, snapshot: is_shared };
            reducer.skip_unreached(&mut gradients).map_err(|error| error.into_exception(py))?;
        }
        let place_of = |index| reducer.place_of(index).filter(|_| !is_shared);
        *handlings = handling::choose(py, slots, *in_place, place_of, |index| reducer.is_kept(index))?;
        Ok(())
    }

    fn abandon(&self, py: Python<'_>) -> PyResult<()> {
        self.shared.state()?.handlings.clear();
        self.shared.blocking(py, reducer::Reducer::abandon)
    }

    /// Ends the step and hands the results over. A `joined` rank brings no gradients. Returns the
    /// fields of the package's `NonFinite` for each step that has been found to be so.
    fn finish(
        &self,
        py: Python<'_>,
        joined: bool,
        hook: Option<Py<PyAny>>,
    ) -> PyResult<Vec<(u64, usize, bool, String)>> {
        let (slots, streams) = (&self.shared.slots, self.shared.streams(py)?);
        let mut state = self.shared.state()?;
        state.note_collectives(py, None)?;
        let State { reducer, handlings, views, has_no_weight, .. } = &mut *state;
        let handlings = std::mem::take(handlings);
        let mut gradients =
            ModelGradients { slots: (!joined && !*has_no_weight).then_some(slots), views, snapshot: false };
        let mut hook = hook.map(PythonHook);
        let results = blocking(py, || {
            let results = reducer.finish(&mut gradients, hook.as_mut().map(|hook| hook as &mut dyn Hook), &streams);
            // A joined rank is inside `Join`, where nobody could catch an error and go on as the other ranks may.
            results.or_else(|error| if joined && error.leaves_ranks_in_step() { Ok(Vec::new()) } else { Err(error) })
        });
        let results = results.map_err(|error| explained(py, error, reducer))?;
        hand_over(py, slots, &handlings, views, &self.gpus, results)?;
        if !self.shared.retain_buffers {
            *views = Views::default();
        }
        Ok(reducer
            .take_nonfinite()
            .into_iter()
            .map(|found| (found.step, found.rank, found.is_scaled, found.text))
            .collect())
    }

    /// A forward begins that may be differentiated, and whose backward may be `synchronised`.
    fn note_forward(&self, synchronised: bool) -> PyResult<()> {
        let reducer = &mut self.shared.state()?.reducer;
        reducer.decline_to_skip();
        synchronised.then(|| reducer.note_forward());
        Ok(())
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
        self.shared.blocking(py, reducer::Reducer::offer_to_skip)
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

    fn set_policy(&self, py: Python<'_>, bucketing: Option<Policy>, reduction: Option<Policy>) -> PyResult<()> {
        self.shared.blocking(py, |reducer| reducer.set_policy(|| selection(bucketing.as_ref(), reduction.as_ref())))
    }

    fn check_same(&self, py: Python<'_>, what: &str, entries: Vec<(String, String)>) -> PyResult<()> {
        self.shared.blocking(py, |reducer| reducer.check_same(what, entries))
    }

    fn gather(&self, py: Python<'_>, what: &str, message: &str) -> PyResult<Vec<String>> {
        self.shared.blocking(py, |reducer| reducer.gather(what, message))
    }

    fn unreduced(&self) -> PyResult<Vec<usize>> {
        self.shared.state().map(|state| state.reducer.unreduced())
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
        blocking(py, || self.queue.run(|channel| Ok(channel.collectives())))
    }

    #[getter]
    fn plan_version(&self) -> u64 {
        self.monitor.plan().version
    }

    fn plan_json(&self) -> PyResult<String> {
        serde_json::to_string(&self.monitor.plan()).map_err(|error| PyRuntimeError::new_err(error.to_string()))
    }

    fn steps_json(&self, last: usize) -> PyResult<String> {
        serde_json::to_string(&self.monitor.steps(last)).map_err(|error| PyRuntimeError::new_err(error.to_string()))
    }

    #[getter]
    fn record_path(&self) -> Option<&Path> {
        self.recorder.as_ref().map(Recorder::path)
    }

    fn shut_down(&self, py: Python<'_>) -> PyResult<()> {
        self.shared.state.try_lock().iter_mut().for_each(|state| state.reducer.decline_to_skip());
        py.detach(|| {
            self.gpus.iter().for_each(|gpu| gpu.shut_down(Leaving::Alone));
            self.queue.shut_down(PARTING_GRACE);
        });
        self.recorder.as_ref().map_or(Ok(()), |recorder| {
            py.detach(|| recorder.close());
            crate::logs::forward(py)
        })
    }
}
