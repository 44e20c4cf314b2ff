//! The hook that autograd calls for each gradient, and the state that it shares with its reducer.

use std::sync::Weak;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

use bucketline::adapter::cuda::StreamId;
use bucketline::adapter::{self, GradientUse, Owner, Steps, WrapperId};
use parking_lot::{Mutex, MutexGuard, ReentrantMutex};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::arming::WRAPPERS;
use crate::device::Device;
use crate::errors::IntoException;
use crate::gradients::{Held, Slot};
use crate::trainer::TorchTrainer;
use crate::views::Views;
use crate::waiting::blocking;

/// What PyTorch's side of a step needs.
#[derive(Default)]
pub struct Backward {
    /// Whether another wrapper may write a gradient before this one has reduced it.
    pub is_shared: bool,
    /// Gives the number of collectives that this backward has made on devices.
    pub count_collectives: Option<Py<PyAny>>,
    /// The package's `CommHook`.
    pub hook: Option<Py<PyAny>>,
    /// Under a hook, the stream on which the last gradient came.
    pub last_stream: Option<StreamId>,
    /// For each parameter.
    pub owners: Vec<Owner>,
    /// For each parameter that its bucket owns from its arrival, the view that it becomes. They are made ahead, since a
    /// small block between two large gradients would keep glibc from reusing those.
    pub views: Vec<Option<Py<PyAny>>>,
}

pub struct State {
    pub reducer: Steps,
    pub backward: Backward,
    pub views: Views,
}

impl State {
    pub fn note_collectives(&mut self, py: Python<'_>, parameter: Option<usize>) -> PyResult<()> {
        if let Some(count) = &self.backward.count_collectives {
            self.reducer.note_collectives(parameter, count.call0(py)?.extract(py)?);
        }
        Ok(())
    }

    /// A hook reads its whole bucket on the current stream of `device`, which must therefore follow the earlier gradients'.
    fn follow_earlier_gradients(&mut self, py: Python<'_>, device: &Device) -> PyResult<()> {
        let stream = device.stream(py)?;
        match (self.backward.last_stream.replace(stream), &self.reducer.gpus()[..]) {
            (Some(last), [gpu]) if last != stream => {
                gpu.mark(last).and_then(|mark| gpu.order_after(stream, &mark)).map_err(|error| error.into_exception(py))
            }
            _ => Ok(()),
        }
    }

    /// For a step that has just begun.
    pub fn prepare(&mut self, py: Python<'_>, slots: &[Slot]) -> PyResult<()> {
        let (is_shared, backward) = (self.backward.is_shared, &mut self.backward);
        for (index, slot) in slots.iter().enumerate() {
            let usage = GradientUse { is_shared, is_kept: self.reducer.is_kept(index) };
            let owner = self.reducer.machine().owner_of(index, usage, || slot.grad(py).map(|grad| grad.is_none()))?;
            let place = (owner == Owner::BucketFromArrival).then(|| self.reducer.place_of(index)).flatten();
            backward.views.push(place.map(|lease| slot.view_of(py, lease).map(Bound::unbind)).transpose()?);
            backward.owners.push(owner);
        }
        Ok(())
    }
}

pub struct Shared {
    pub id: WrapperId,
    pub state: Mutex<State>,
    pub slots: Vec<Slot>,
    pub devices: Vec<Device>,
    /// Autograd has a thread for each device, and their gradients take turns.
    pub arrivals: ReentrantMutex<()>,
    /// The autograd task that the last gradient came from; `on_task` is told of each change.
    pub task: AtomicI64,
    pub on_task: Py<PyAny>,
}

/// Adds the step at which the ranks' counts of forwards parted, if they have, to an error's message.
pub fn explained(py: Python<'_>, error: PyErr, reducer: &Steps) -> PyErr {
    if let Some(parting) = reducer.machine().forwards_parted().filter(|_| error.is_instance_of::<PyRuntimeError>(py)) {
        let message = format!("{}\n{parting}", error.value(py));
        let _keeps_its_own = error.value(py).setattr("args", (message,));
    }
    error
}

impl Shared {
    pub fn state(&self) -> PyResult<MutexGuard<'_, State>> {
        let busy = || PyRuntimeError::new_err("this model is reducing its gradients, and cannot run again meanwhile");
        self.state.try_lock().ok_or_else(busy)
    }

    pub fn blocking<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut Steps) -> adapter::Result<T> + Send,
    ) -> PyResult<T> {
        let reducer = &mut self.state()?.reducer;
        blocking(py, || work(reducer)).map_err(|error| explained(py, error, reducer))
    }

    pub fn streams(&self, py: Python<'_>) -> PyResult<Vec<StreamId>> {
        self.devices.iter().map(|device| device.stream(py)).collect()
    }

    fn arrive(&self, py: Python<'_>, index: usize) -> PyResult<()> {
        static CURRENT_TASK: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let _turn = loop {
            match self.arrivals.try_lock() {
                Some(turn) => break turn,
                // Whoever has the turn may need the GIL to finish.
                None => py.detach(|| drop(self.arrivals.lock())),
            }
        };
        let (slot, armed) = (&self.slots[index], WRAPPERS.lock().is_armed(self.id));
        if armed {
            let task = CURRENT_TASK.import(py, "torch._C", "_current_graph_task_id")?.call0()?.extract()?;
            if self.task.swap(task, Relaxed) != task {
                self.on_task.call0(py)?;
            }
        }
        let (is_taken, is_shared) = {
            let State { reducer, backward, .. } = &*self.state()?;
            (reducer.machine().options().is_some_and(|options| !options.is_idle()), backward.is_shared)
        };
        if !armed || !is_taken || slot.delayed {
            self.state()?.reducer.touch(index);
            return Ok(());
        }
        let gradient = slot.read(py, false, is_shared)?;
        let mut state = self.state()?;
        if state.reducer.machine().counts_collectives() {
            state.note_collectives(py, Some(index))?;
        }
        if let Some(device) = slot.device.as_ref().filter(|_| state.backward.hook.is_some()) {
            state.follow_earlier_gradients(py, device)?;
        }
        let State { reducer, backward, views } = &mut *state;
        let went_in =
            reducer.arrive(index, gradient.as_ref().map(Held::view)).map_err(|error| error.into_exception(py))?;
        let is_view = went_in && backward.owners.get(index) == Some(&Owner::BucketAlways);
        let place = is_view.then(|| reducer.place_of(index)).flatten();
        if reducer.machine().has_actions() {
            let trainer = &mut TorchTrainer::for_hook(backward.hook.as_ref(), views);
            let packed = if self.devices.is_empty() && trainer.hook.is_none() {
                reducer.launch_due(trainer).map_err(|error| error.into_exception(py))
            } else {
                blocking(py, || reducer.launch_due(trainer))
            };
            packed?.into_iter().try_for_each(|index| views.adopt(py, index, &self.slots[index]))?;
        }
        match (backward.views.get(index), place) {
            (Some(Some(view)), _) if went_in => slot.move_into(view.bind(py)),
            (_, Some(lease)) => slot.rebind(py, lease),
            _ => Ok(()),
        }
    }
}

/// A parameter's post-accumulate hook. It does not keep the reducer alive.
#[pyclass(frozen, module = "bucketline._native")]
pub struct GradientHook {
    pub shared: Weak<Shared>,
    pub index: usize,
}

#[pymethods]
impl GradientHook {
    fn __call__(&self, parameter: &Bound<'_, PyAny>) -> PyResult<()> {
        self.shared.upgrade().map_or(Ok(()), |shared| shared.arrive(parameter.py(), self.index))
    }
}
