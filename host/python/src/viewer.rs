//! Run records without a job, and so without PyTorch.

use std::path::PathBuf;

use bucketline::adapter::collectives::Pending;
use bucketline::adapter::{self, Dashboard};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::waiting::blocking;

/// Serves a record for as long as it lives.
#[pyclass(frozen, module = "bucketline._native")]
pub struct Viewer(Dashboard);

#[pymethods]
impl Viewer {
    #[new]
    fn new(py: Python<'_>, record: PathBuf, address: String) -> PyResult<Self> {
        // On a thread of its own, so that Ctrl-C gets through while a long record is read.
        let started = blocking(py, || Pending::spawn(move || adapter::view_record(&record, &address))?.take())?;
        started.map(Self).map_err(PyRuntimeError::new_err)
    }

    #[getter]
    fn url(&self) -> String {
        self.0.url()
    }
}

/// What `bucketline report` shows of a record, as JSON.
#[pyfunction]
pub fn record_report(py: Python<'_>, record: PathBuf) -> PyResult<String> {
    let read = move || adapter::record_report_json(&record).map_err(|error| error.to_string());
    blocking(py, || Pending::spawn(read)?.take())?.map_err(PyRuntimeError::new_err)
}

/// The recorded model's parameters, as JSON.
#[pyfunction]
pub fn recorded_parameters(record: PathBuf) -> PyResult<String> {
    let parameters = adapter::recorded_parameters(&record);
    parameters.map(|list| list.to_string()).map_err(|error| PyRuntimeError::new_err(error.to_string()))
}
