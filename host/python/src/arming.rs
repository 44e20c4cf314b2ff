//! A wrapper's entry among those of the process, which says whether a backward is one of its steps.

use std::collections::HashSet;

use bucketline::adapter::{Misuse, OnOutput, WrapperId, Wrappers};
use parking_lot::Mutex;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

pub static WRAPPERS: Mutex<Wrappers> = Mutex::new(Wrappers::new());

/// The methods are those of [`Wrappers`].
#[pyclass(frozen, module = "bucketline._native")]
pub struct Arming {
    #[pyo3(get)]
    pub id: WrapperId,
}

pub fn refused(misuse: Misuse) -> PyErr {
    PyRuntimeError::new_err(misuse.to_string())
}

#[pymethods]
impl Arming {
    #[new]
    fn new(parameters: HashSet<usize>, devices: Vec<usize>, in_place: bool) -> Self {
        Self { id: WRAPPERS.lock().add(parameters, devices, in_place) }
    }

    fn retire(&self) {
        WRAPPERS.lock().retire(self.id);
    }

    fn is_armed(&self) -> bool {
        WRAPPERS.lock().is_armed(self.id)
    }

    fn others_armed(&self) -> Vec<WrapperId> {
        WRAPPERS.lock().others_armed(self.id)
    }

    fn check_forward(&self) -> PyResult<()> {
        WRAPPERS.lock().check_forward(self.id).map_err(refused)
    }

    fn synchronised_forward_ended(&self, outputs_are_watched: bool) {
        WRAPPERS.lock().synchronised_forward_ended(self.id, outputs_are_watched);
    }

    fn local_forward_ended(&self) {
        WRAPPERS.lock().local_forward_ended(self.id);
    }

    fn output_reached(&self, may_sync: bool, accumulates: bool) -> &'static str {
        match WRAPPERS.lock().output_reached(self.id, may_sync, accumulates) {
            OnOutput::Ignore => "ignore",
            OnOutput::Begin => "begin",
            OnOutput::ArmedForThisPass => "armed",
        }
    }

    fn disarm(&self) {
        WRAPPERS.lock().disarm(self.id);
    }

    /// The fields of the package's `Rivals`.
    fn check_backward(&self) -> PyResult<(bool, bool, bool)> {
        let rivals = WRAPPERS.lock().check_backward(self.id).map_err(refused)?;
        Ok((rivals.is_shared, rivals.gives_way, rivals.is_alone))
    }

    fn backward_began(&self) {
        WRAPPERS.lock().backward_began(self.id);
    }

    fn backward_ended(&self) -> bool {
        WRAPPERS.lock().backward_ended(self.id)
    }

    fn backward_failed(&self) {
        WRAPPERS.lock().backward_failed(self.id);
    }

    fn set_finalized_by_hand(&self, is_by_hand: bool) -> PyResult<()> {
        WRAPPERS.lock().set_finalized_by_hand(self.id, is_by_hand).map_err(refused)
    }

    fn finalize(&self) -> PyResult<()> {
        WRAPPERS.lock().finalize(self.id).map_err(refused)
    }

    fn check_reduced(&self) -> PyResult<()> {
        WRAPPERS.lock().check_reduced(self.id).map_err(refused)
    }
}

impl Drop for Arming {
    fn drop(&mut self) {
        WRAPPERS.lock().remove(self.id);
    }
}
