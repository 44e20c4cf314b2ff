//! The hook that autograd calls for each gradient, and the state that it shares with its reducer.

use std::sync::Weak;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64};

use bucketline::internal::cuda::StreamId;
use bucketline::internal::reducer;
use parking_lot::{Mutex, MutexGuard, ReentrantMutex};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::device::Device;
use crate::errors::IntoException;
use crate::gradients::{Held, Slot};
use crate::handling::Handling;
use crate::views::Views;
use crate::waiting::blocking;

pub struct State {
    pub reducer: reducer::Reducer,
    /// For each parameter, during a step.
    pub handlings: Vec<Handling>,
    pub views: Views,
    /// Whether this rank's gradients are left out of the step.
    pub has_no_weight: bool,
    /// Gives the number of collectives that this backward has made on devices.
    pub count_collectives: Option<Py<PyAny>>,
}

impl State {
    pub fn note_collectives(&mut self, py: Python<'_>, parameter: Option<usize>) -> PyResult<()> {
        if let Some(count) = &self.count_collectives {
            self.reducer.note_collectives(parameter, count.call0(py)?.extract(py)?);
        }
        Ok(())
    }
}

pub struct Shared {
    pub state: Mutex<State>,
    pub slots: Vec<Slot>,
    pub devices: Vec<Device>,
    /// Autograd has a thread for each device, and their gradients take turns.
    pub arrivals: ReentrantMutex<()>,
    pub in_place: bool,
    pub retain_buffers: bool,
    /// Whether another wrapper may write a gradient before this one has reduced it.
    pub has_rival: AtomicBool,
    /// Whether gradients belong to a synchronised backward.
    pub armed: AtomicBool,
    /// The autograd task that the last gradient came from; `on_task` is told of each change.
    pub task: AtomicI64,
    pub on_task: Py<PyAny>,
}

/// Adds the step at which the ranks' counts of forwards parted, if they have, to an error's message.
pub fn explained(py: Python<'_>, error: PyErr, reducer: &reducer::Reducer) -> PyErr {
    if let Some(parting) = reducer.parting().filter(|_| error.is_instance_of::<PyRuntimeError>(py)) {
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
        work: impl FnOnce(&mut reducer::Reducer) -> reducer::Result<T> + Send,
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
        let (slot, armed) = (&self.slots[index], self.armed.load(Relaxed));
        if armed {
            let task = CURRENT_TASK.import(py, "torch._C", "_current_graph_task_id")?.call0()?.extract()?;
            if self.task.swap(task, Relaxed) != task {
                self.on_task.call0(py)?;
            }
        }
        if !armed || slot.delayed || self.state()?.has_no_weight {
            self.state()?.reducer.touch(index);
            return Ok(());
        }
        let gradient = slot.read(py, false, self.has_rival.load(Relaxed))?;
        let mut state = self.state()?;
        if state.reducer.counts_collectives() {
            state.note_collectives(py, Some(index))?;
        }
        let State { reducer, handlings, views, .. } = &mut *state;
        let place =
            reducer.arrive(index, gradient.as_ref().map(Held::view)).map_err(|error| error.into_exception(py))?;
        if self.devices.is_empty() {
            reducer.launch_due().map_err(|error| error.into_exception(py))?;
        } else if reducer.has_bucket_due() {
            let packed = blocking(py, || reducer.launch_due())?;
            packed.into_iter().try_for_each(|index| views.adopt(py, index, &self.slots[index]))?;
        }
        match (place, handlings.get(index)) {
            (Some(_), Some(Handling::MoveInto(view))) => slot.move_into(view.bind(py)),
            (Some(lease), _) if self.in_place => slot.rebind(py, lease),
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
