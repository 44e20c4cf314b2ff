//! PyTorch's store, as the place where ranks meet, and its process group, as a carrier between hosts.

mod torch_store;

use std::sync::Arc;

use bucketline::adapter::collectives::{Carrier, Channel, Membership, Network};
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use self::torch_store::{Server, TorchStore};
use crate::waiting::{blocking, duration};

/// The package's `TorchCarrier`.
struct TorchCarrier(Py<PyAny>);

impl TorchCarrier {
    fn with<T>(&self, call: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>) -> Result<T, String> {
        let outcome = Python::try_attach(|py| call(self.0.bind(py)).map_err(|error| error.to_string()));
        outcome.unwrap_or_else(|| Err("Python is shutting down".into()))
    }
}

impl Carrier for TorchCarrier {
    fn send(&self, rank: usize, tag: u32, bytes: &[u8]) -> Result<(), String> {
        self.with(|carrier| carrier.call_method1("send", (rank, tag, PyByteArray::new(carrier.py(), bytes))).map(drop))
    }

    fn receive(&self, rank: usize, tag: u32, len: usize) -> Result<Vec<u8>, String> {
        self.with(|carrier| Ok(carrier.call_method1("receive", (rank, tag, len))?.cast::<PyByteArray>()?.to_vec()))
    }
}

/// The fields of the package's `Rendezvous`.
#[derive(FromPyObject)]
pub struct Rendezvous {
    store: Py<PyAny>,
    server: Option<Server>,
    rank: usize,
    size: usize,
    timeout_s: f64,
    carrier: Option<Py<PyAny>>,
}

impl Rendezvous {
    pub fn connect(self, py: Python<'_>, name: &str) -> PyResult<Channel> {
        let member = Membership { rank: self.rank, size: self.size, timeout: duration(self.timeout_s)? };
        let carrier = self.carrier.map(|carrier| Arc::new(TorchCarrier(carrier)) as Arc<dyn Carrier>);
        // Read with the GIL held, since Python's threads change the environment under it.
        let network = Network::from_environment().map(|network| Network { carrier, ..network });
        blocking(py, || {
            let store = TorchStore::start(self.store, self.server, member.timeout)?;
            Channel::connect_over(&network?, &store, name, member)
        })
    }
}
