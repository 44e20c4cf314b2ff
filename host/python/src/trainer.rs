//! Gives a step what it asks of PyTorch: the gradients that did not arrive by themselves, and the communication hook.

use std::time::Duration;

use bucketline::adapter::cuda::{DeviceSlice, StreamId};
use bucketline::adapter::{Error, HookBucket, Layout, Result, Trainer, Visitor};
use pyo3::prelude::*;

use crate::gradients::{Held, Slot};
use crate::views::Views;
use crate::waiting::duration;

fn from_python(error: PyErr) -> Error {
    Error::Trainer(Box::new(error))
}

pub struct TorchTrainer<'a> {
    /// None on a rank that brings no gradient.
    pub slots: Option<&'a [Slot]>,
    pub views: &'a Views,
    /// Whether another wrapper may write a gradient before a device has read it.
    pub snapshot: bool,
    /// The package's `CommHook`.
    pub hook: Option<&'a Py<PyAny>>,
    pub streams: Vec<StreamId>,
    pub memories: Vec<DeviceSlice>,
}

impl<'a> TorchTrainer<'a> {
    /// For actions that read no gradient themselves.
    pub fn for_hook(hook: Option<&'a Py<PyAny>>, views: &'a Views) -> Self {
        Self { slots: None, views, snapshot: false, hook, streams: Vec::new(), memories: Vec::new() }
    }

    fn with_hook<T: Default>(&self, call: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>) -> Result<T> {
        self.hook.map_or(Ok(T::default()), |hook| Python::attach(|py| call(hook.bind(py)))).map_err(from_python)
    }
}

impl Trainer for TorchTrainer<'_> {
    fn read(&mut self, parameters: &[usize], densify: bool, visit: &mut Visitor<'_>) -> Result<()> {
        let Some(slots) = self.slots.filter(|_| !parameters.is_empty()) else {
            return ().read(parameters, densify, visit);
        };
        // The GIL is taken once for all of them, since each taking can wait for another thread's time slice.
        Python::attach(|py| {
            parameters.iter().try_for_each(|&index| {
                let slot = &slots[index];
                let held = self.views.evict(py, index, slot).and_then(|()| slot.read(py, densify, self.snapshot));
                visit(index, held.map_err(from_python)?.as_ref().map(Held::view))
            })
        })
    }

    fn start_hook(&mut self, HookBucket { index, is_last, layout, members, factor, .. }: &HookBucket) -> Result<()> {
        let arguments = (index, is_last, *layout == Layout::Sparse, members, factor);
        self.with_hook(|hook| hook.call_method1("start", arguments).map(drop))
    }

    fn finish_hook(&mut self, HookBucket { index, members, .. }: &HookBucket) -> Result<Duration> {
        self.with_hook(|hook| duration(hook.call_method1("finish", (index, members))?.extract()?))
    }

    fn drop_hooks(&mut self) -> Result<()> {
        self.with_hook(|hook| hook.call_method0("drop_all").map(drop))
    }

    fn has_optimizer(&self) -> bool {
        let ask =
            |py: Python<'_>| py.import("bucketline._support.instances")?.call_method0("has_optimizer")?.is_truthy();
        Python::attach(ask).unwrap_or(false)
    }

    fn streams(&self) -> &[StreamId] {
        &self.streams
    }

    fn memories(&self) -> &[DeviceSlice] {
        &self.memories
    }
}
