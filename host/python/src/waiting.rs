//! Waits without the GIL, while signal handlers and log lines still get through.

use std::cell::Cell;
use std::time::Duration;

use bucketline::internal::collectives::interruptible;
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
    let outcome = Python::try_attach(|py| logs::forward(py).and_then(|()| py.check_signals()));
    outcome.and_then(Result::err).map(|error| RAISED.set(Some(error))).is_some()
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
