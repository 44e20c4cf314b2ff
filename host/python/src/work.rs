//! A collective or a message in progress.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bucketline::adapter::DType;
use bucketline::adapter::collectives::{self, Error, Pending, SparseTensor, Transfer};
use bucketline::adapter::cuda::{Gpu, InBackground};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::device::Device;
use crate::sparse;
use crate::waiting::{blocking, duration};

/// What a collective gives besides the changes to its tensors.
pub enum Output {
    Nothing,
    Sparse(SparseTensor, DType, Vec<usize>),
}

impl Output {
    pub fn into_object(self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        match self {
            Self::Nothing => Ok(py.None()),
            Self::Sparse(result, dtype, shape) => sparse::to_torch(py, result, dtype, &shape).map(Bound::unbind),
        }
    }
}

pub enum Progress {
    Collective(Pending<Output>),
    Message(Transfer),
    Device(DeviceWork),
}

#[pyclass(frozen, module = "bucketline._native")]
pub struct Work(pub Progress);

#[pymethods]
impl Work {
    #[getter]
    fn is_on_device(&self) -> bool {
        matches!(self.0, Progress::Device(_))
    }

    fn is_done(&self) -> bool {
        match &self.0 {
            Progress::Collective(pending) => pending.is_done(),
            Progress::Message(transfer) => transfer.pending.is_done(),
            Progress::Device(work) => work.is_done(),
        }
    }

    /// Waits for the end, and says whether it came in time. A message that does not raises instead.
    fn wait(&self, py: Python<'_>, timeout_s: Option<f64>) -> PyResult<bool> {
        let timeout = timeout_s.map(duration).transpose()?;
        match &self.0 {
            Progress::Collective(pending) => blocking(py, || pending.wait(timeout.unwrap_or(Duration::MAX))),
            Progress::Message(transfer) => blocking(py, || transfer.wait(timeout).map(|()| true)),
            Progress::Device(work) => work.wait(py, timeout),
        }
    }

    /// Once only, when done: a sparse result, a message's other rank, or None. Raises if the work failed.
    fn take(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        // A later call ran this one and was interrupted. That call has raised the interrupt; here it is a failure.
        let as_failure =
            |error| if matches!(error, Error::Interrupted) { Error::Broken(Box::new(error)) } else { error };
        match &self.0 {
            Progress::Collective(pending) => blocking(py, || pending.take().map_err(as_failure))?.into_object(py),
            Progress::Message(transfer) => blocking(py, || transfer.pending.take())?.into_py_any(py),
            Progress::Device(work) => blocking(py, || work.take().map_err(as_failure)).map(|()| py.None()),
        }
    }
}

/// A collective that is queued on a device.
pub struct DeviceWork {
    pub agreed: Pending<()>,
    pub queued: InBackground,
    pub gpu: Arc<Gpu>,
    pub device: Arc<Device>,
}

impl DeviceWork {
    fn is_done(&self) -> bool {
        self.agreed.is_done() && self.queued.done.is_done().unwrap_or(true)
    }

    /// Waits until all ranks have made the call, and makes the current stream wait for its end. With a `timeout` the
    /// host waits for that too, as with PyTorch's NCCL groups. Says whether it came in time.
    fn wait(&self, py: Python<'_>, timeout: Option<Duration>) -> PyResult<bool> {
        let (stream, start) = (self.device.stream(py)?, Instant::now());
        blocking(py, || -> collectives::Result<bool> {
            self.queued.precede(&self.gpu, stream)?;
            let in_time = self.agreed.wait(timeout.unwrap_or(Duration::MAX))?;
            timeout.filter(|_| in_time).map_or(Ok(in_time), |timeout| {
                self.gpu.wait_at_most(&self.queued.done, timeout.saturating_sub(start.elapsed()))
            })
        })
    }

    /// Once only.
    fn take(&self) -> collectives::Result<()> {
        self.agreed.take().and_then(|()| self.gpu.check_for(&self.queued.done))
    }
}
