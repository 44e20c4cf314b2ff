//! Turns Rust errors into the exceptions that PyTorch's users catch.

use bucketline::adapter::{self, Verdict, collectives};
use pyo3::exceptions::{PyKeyboardInterrupt, PyRuntimeError};
use pyo3::prelude::*;

pub trait IntoException {
    fn into_exception(self, py: Python<'_>) -> PyErr;
}

impl IntoException for collectives::Error {
    fn into_exception(self, py: Python<'_>) -> PyErr {
        match self {
            Self::Interrupted => PyKeyboardInterrupt::new_err(()),
            Self::Invalid(text) => PyRuntimeError::new_err(text),
            other => backend_error(py, other.to_string()),
        }
    }
}

impl IntoException for adapter::Error {
    fn into_exception(self, py: Python<'_>) -> PyErr {
        match self {
            Self::Collective(error) => error.into_exception(py),
            Self::Trainer(error) => {
                error.downcast().map_or_else(|other| PyRuntimeError::new_err(other.to_string()), |error| *error)
            }
            Self::Verdict(Verdict::Abandoned { .. }) => backend_error(py, self.to_string()),
            other => PyRuntimeError::new_err(other.to_string()),
        }
    }
}

/// `torch.distributed.DistBackendError`, a `RuntimeError`.
fn backend_error(py: Python<'_>, text: String) -> PyErr {
    let exception = py.import("torch.distributed").and_then(|module| module.call_method1("DistBackendError", (&text,)));
    exception.map_or_else(|_| PyRuntimeError::new_err(text), PyErr::from_value)
}
