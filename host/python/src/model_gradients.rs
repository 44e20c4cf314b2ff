//! Gives the reducer the gradients that did not arrive by themselves, and the user's communication hook.

use bucketline::internal::reducer::{self, Gradients, Hook, HookBucket, Layout, Visitor};
use pyo3::prelude::*;

use crate::gradients::{Held, Slot};
use crate::views::Views;

fn from_python(error: PyErr) -> reducer::Error {
    reducer::Error::Trainer(Box::new(error))
}

pub struct ModelGradients<'a> {
    /// None on a rank that has run out of input.
    pub slots: Option<&'a [Slot]>,
    pub views: &'a Views,
    /// Whether another wrapper may write a gradient before a device has read it.
    pub snapshot: bool,
}

impl Gradients for ModelGradients<'_> {
    fn has_optimizer(&self) -> bool {
        let ask =
            |py: Python<'_>| py.import("bucketline._support.instances")?.call_method0("has_optimizer")?.is_truthy();
        Python::attach(ask).unwrap_or(false)
    }

    fn has_joined(&self) -> bool {
        self.slots.is_none()
    }

    fn read(&mut self, parameters: &[usize], densify: bool, visit: &mut Visitor<'_>) -> reducer::Result<()> {
        let Some(slots) = self.slots.filter(|_| !parameters.is_empty()) else {
            return parameters.iter().try_for_each(|&index| visit(index, None));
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
}

pub struct PythonHook(pub Py<PyAny>);

impl Hook for PythonHook {
    fn reduce(
        &mut self,
        HookBucket { index, is_last, layout, members, factor }: HookBucket<'_>,
    ) -> reducer::Result<()> {
        let arguments = (index, is_last, layout == Layout::Sparse, members.to_vec(), factor);
        Python::attach(|py| self.0.call1(py, arguments).map(drop)).map_err(from_python)
    }
}
