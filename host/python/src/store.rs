//! PyTorch's store, as the place where ranks meet.

use bucketline::Store;
use bucketline::internal::collectives::{Channel, Membership};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::waiting::{blocking, duration};

struct TorchStore(Py<PyAny>);

impl Store for TorchStore {
    fn set(&self, key: &str, value: &[u8]) -> Result<(), String> {
        let set = |py: Python<'_>| self.0.call_method1(py, "set", (key, PyBytes::new(py, value))).map(drop);
        Python::attach(set).map_err(|error| error.to_string())
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, String> {
        let get = |py: Python<'_>| -> PyResult<_> {
            let store = self.0.bind(py);
            let is_set = store.call_method1("check", ([key],))?.is_truthy()?;
            is_set.then(|| store.call_method1("get", (key,))?.extract()).transpose()
        };
        Python::attach(get).map_err(|error| error.to_string())
    }
}

/// The fields of the package's `Meeting`.
#[derive(FromPyObject)]
pub struct Meeting {
    store: Py<PyAny>,
    rank: usize,
    size: usize,
    timeout_s: f64,
}

impl Meeting {
    pub fn connect(self, py: Python<'_>, name: &str) -> PyResult<Channel> {
        let member = Membership { rank: self.rank, size: self.size, timeout: duration(self.timeout_s)? };
        let store = TorchStore(self.store);
        blocking(py, || Channel::connect(&store, name, member))
    }
}
