//! Waits without the GIL, while signal handlers and log lines still get through.

use std::cell::Cell;
use std::time::Duration;

use bucketline::adapter::collectives::{Threads, interruptible, set_threads};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::errors::IntoException;
use crate::logs;

/// How long a rank that is leaving lets its unfinished background work go on.
pub const PARTING_GRACE: Duration = Duration::from_secs(2);

thread_local! {
    /// What a signal handler raised during the wait in progress.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

fn handler_raised() -> bool {
    let error =
        RAISED.take().or_else(|| Python::try_attach(|py| logs::forward(py).and_then(|()| py.check_signals()))?.err());
    error.map(|error| RAISED.set(Some(error))).is_some()
}

/// Runs Python code during a wait. A signal handler may raise in it, which then ends the wait.
fn during_wait<T>(call: impl FnOnce(Python<'_>) -> PyResult<T>) -> Option<T> {
    Python::try_attach(call)?.map_err(|error| RAISED.set(Some(error))).ok()
}

/// Lets the search for deadlocks go by Python's threads, since the process has many others that never make a call.
pub fn show_threads() {
    set_threads(Threads {
        current: || during_wait(|py| py.import("threading")?.call_method0("get_ident")?.extract()).unwrap_or_default(),
        find_active: |waiting| {
            during_wait(|py| {
                py.import("bucketline._support.threads")?.call_method1("find_active", (waiting,))?.extract()
            })
            .unwrap_or_else(|| Some("unknown".into()))
        },
    });
}

pub fn blocking<T: Send, E: IntoException + Send>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T, E> + Send,
) -> PyResult<T> {
    let result = py.detach(|| interruptible(handler_raised, work));
    RAISED.take().map_or_else(|| logs::forward(py), Err)?;
    result.map_err(|error| error.into_exception(py))
}

pub fn duration(seconds: f64) -> PyResult<Duration> {
    Duration::try_from_secs_f64(seconds).map_err(|_| PyValueError::new_err(format!("{seconds} s is not a timeout")))
}
