//! The collectives behind the `torch.distributed` backend, for the tensors of one CUDA device.
//!
//! They are queued on the device by the calling thread. The ranks compare their calls on the CPU channel: a blocking
//! call before it is queued, and a background one after, since it must not wait for the other ranks.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bucketline::adapter::collectives::{Channel, ChannelQueue};
use bucketline::adapter::cuda::{Collective, DeviceTable, Gpu, Shutdown, Travel, all_reduce_on_device};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::device::Device;
use crate::errors::IntoException;
use crate::request::{Request, op_named};
use crate::waiting::{blocking, duration};
use crate::work::{DeviceWork, Progress, Work};

type Tensor<'py> = Bound<'py, PyAny>;

static COLLECTIVES: AtomicU64 = AtomicU64::new(0);

/// How many collectives this process has made on devices, in all groups of this backend.
#[pyfunction]
pub fn count_device_collectives() -> u64 {
    COLLECTIVES.load(Relaxed)
}

/// Has the methods of `Group` that take tensors, and returns what they do.
#[pyclass(frozen, module = "bucketline._native")]
pub struct DeviceGroup {
    queue: Arc<ChannelQueue>,
    gpu: Arc<Gpu>,
    device: Arc<Device>,
}

impl DeviceGroup {
    /// A collective call.
    pub fn connect(py: Python<'_>, queue: &Arc<ChannelQueue>, device: Device) -> PyResult<Self> {
        let gpu = blocking(py, || queue.run(|channel| Gpu::connect(channel, device.ordinal)))?;
        Ok(Self { queue: Arc::clone(queue), gpu: Arc::new(gpu), device: Arc::new(device) })
    }

    fn start(&self, py: Python<'_>, request: Request, collective: Collective) -> PyResult<Py<PyAny>> {
        let gpu = &*self.gpu;
        let signature = collective.signature(gpu).map_err(|error| error.into_exception(py))?;
        COLLECTIVES.fetch_add(1, Relaxed);
        let (name, is_background) = (request.name.clone(), request.is_background);
        let agree = request.job(move |channel, call| signature.agree(channel, call))?;
        if !is_background {
            let launch = |channel: &mut Channel| {
                agree(channel)?;
                collective.launch(gpu, &name).map_err(|error| channel.fail(error))
            };
            blocking(py, || self.queue.run(launch))?;
            return Ok(py.None());
        }
        // By the time that a difference shows, the devices are out of step.
        let agree = move |channel: &mut Channel| agree(channel).map_err(|error| channel.fail(error));
        let (agreed, queued) = blocking(py, || {
            let agreed = self.queue.submit(agree)?;
            match collective.launch_in_background(gpu, &name) {
                Ok(queued) => Ok((agreed, queued)),
                Err(error) if agreed.is_done() => agreed.take().and(Err(error)),
                Err(error) => Err(error),
            }
        })?;
        let work = DeviceWork { agreed, queued, gpu: Arc::clone(&self.gpu), device: Arc::clone(&self.device) };
        Work(Progress::Device(work)).into_py_any(py)
    }
}

#[pymethods]
impl DeviceGroup {
    fn all_reduce(&self, py: Python<'_>, request: Request, op: &str, tensor: Tensor<'_>) -> PyResult<Py<PyAny>> {
        let (op, (data, dtype)) = (op_named(op, self.queue.size())?, self.device.plain(&tensor)?);
        self.start(py, request, Collective::AllReduce { op, dtype, data })
    }

    /// The host needs the counts of rows, so this never runs in the background.
    fn all_reduce_sparse<'py>(
        &self,
        py: Python<'py>,
        request: Request,
        op: &str,
        tensor: Tensor<'py>,
    ) -> PyResult<Tensor<'py>> {
        let (op, table) = (op_named(op, self.queue.size())?, self.device.coo(&tensor)?);
        COLLECTIVES.fetch_add(1, Relaxed);
        let job = request.job(|channel, call| {
            let own = DeviceTable { name: "the tensor", entries: &table, weight: 1.0, overflow: None };
            all_reduce_on_device(&self.gpu, channel, call, op, Travel::Chosen, &[own])
        })?;
        let mut results = blocking(py, || self.queue.run(job))?.tables;
        self.device.sparse_tensor(py, results.remove(0), table.dtype, &table.shape)
    }

    fn reduce(
        &self,
        py: Python<'_>,
        request: Request,
        op: &str,
        root: usize,
        tensor: Tensor<'_>,
    ) -> PyResult<Py<PyAny>> {
        let (op, (data, dtype)) = (op_named(op, self.queue.size())?, self.device.plain(&tensor)?);
        self.start(py, request, Collective::Reduce { op, dtype, root, data })
    }

    fn reduce_scatter(
        &self,
        py: Python<'_>,
        request: Request,
        op: &str,
        inputs: Vec<Tensor<'_>>,
        output: Tensor<'_>,
    ) -> PyResult<Py<PyAny>> {
        let (op, (output, dtype)) = (op_named(op, self.queue.size())?, self.device.plain(&output)?);
        self.start(
            py,
            request,
            Collective::ReduceScatter { op, dtype, inputs: self.device.plain_list(&inputs)?, output },
        )
    }

    fn broadcast(&self, py: Python<'_>, request: Request, root: usize, tensor: Tensor<'_>) -> PyResult<Py<PyAny>> {
        self.start(py, request, Collective::Broadcast { root, data: self.device.plain(&tensor)?.0 })
    }

    fn all_gather(
        &self,
        py: Python<'_>,
        request: Request,
        input: Tensor<'_>,
        outputs: Vec<Tensor<'_>>,
    ) -> PyResult<Py<PyAny>> {
        let (input, outputs) = (self.device.plain(&input)?.0, self.device.plain_list(&outputs)?);
        self.start(py, request, Collective::AllGather { input, outputs })
    }

    fn all_to_all(
        &self,
        py: Python<'_>,
        request: Request,
        inputs: Vec<Tensor<'_>>,
        outputs: Vec<Tensor<'_>>,
    ) -> PyResult<Py<PyAny>> {
        let (inputs, outputs) = (self.device.plain_list(&inputs)?, self.device.plain_list(&outputs)?);
        self.start(py, request, Collective::AllToAll { inputs, outputs })
    }

    /// Makes the host wait for the collectives that are queued.
    fn wait_for_all(&self, py: Python<'_>) -> PyResult<()> {
        blocking(py, || self.gpu.wait_for_all())
    }

    fn set_timeout(&self, timeout_s: f64) -> PyResult<()> {
        duration(timeout_s).map(|timeout| self.gpu.set_timeout(timeout))
    }

    fn shut_down(&self, py: Python<'_>, at_once: bool) {
        py.detach(|| self.gpu.shut_down(if at_once { Shutdown::AtOnce } else { Shutdown::Together }));
    }
}
