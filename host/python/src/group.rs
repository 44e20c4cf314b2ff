//! The collectives behind the `torch.distributed` backend.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use bucketline::adapter::DType;
use bucketline::adapter::collectives::{self, Call, Channel, ChannelQueue, PointToPoint, Reduction, all_reduce_coo};
use pyo3::prelude::*;
use pyo3::{IntoPyObjectExt, intern};

use crate::device::Device;
use crate::device_group::DeviceGroup;
use crate::errors::IntoException;
use crate::gradients::is_sparse;
use crate::request::{Request, op_named, usual_op};
use crate::sparse::SparseParts;
use crate::store::Rendezvous;
use crate::tensor::Tensor;
use crate::waiting::{PARTING_GRACE, blocking, duration};
use crate::work::{Output, Progress, Work};

/// Each collective returns its result, or a `Work` if it runs in the background.
#[pyclass(frozen, module = "bucketline._native")]
pub struct Group {
    queue: Arc<ChannelQueue>,
    p2p: PointToPoint,
}

#[pymethods]
impl Group {
    #[new]
    fn new(py: Python<'_>, meeting: Rendezvous) -> PyResult<Self> {
        let (queue, p2p) = PointToPoint::beside(meeting.connect(py, "group")?);
        Ok(Self { queue: Arc::new(queue), p2p })
    }

    /// A collective call. The result takes the tensors of `device`.
    fn on_device(&self, py: Python<'_>, device: Device) -> PyResult<DeviceGroup> {
        DeviceGroup::connect(py, &self.queue, device)
    }

    fn all_reduce(&self, py: Python<'_>, request: Request, op: &str, mut tensor: Tensor) -> PyResult<Py<PyAny>> {
        let reduction = self.reduction(py, op, tensor.dtype)?;
        self.dense(py, request, move |channel, call| channel.all_reduce(call, reduction, tensor.as_mut_slice()))
    }

    /// The same from PyTorch's own arguments, which saves the package reading them. Says whether it could make the call.
    fn all_reduce_if_usual(
        &self,
        tensor: &Bound<'_, PyAny>,
        options: &Bound<'_, PyAny>,
        op_names: &Bound<'_, PyAny>,
    ) -> PyResult<bool> {
        let py = tensor.py();
        let op = if is_sparse(tensor)? { None } else { usual_op(options, op_names)? };
        let Some(op) = op else { return Ok(false) };
        let Some(mut plain) = Tensor::if_usual(tensor)? else { return Ok(false) };
        // As the package describes it, since other ranks may take the general way.
        let about = &format!("{}{:?}", plain.dtype, tensor.getattr(intern!(py, "shape"))?.extract::<Vec<usize>>()?);
        let (call, reduction) = (Call { name: "all_reduce", about }, self.reduction(py, op.to_str()?, plain.dtype)?);
        let bytes = plain.as_mut_slice();
        blocking(py, || self.queue.run(|channel| channel.all_reduce(call, reduction, bytes))).map(|()| true)
    }

    fn all_reduce_sparse(
        &self,
        py: Python<'_>,
        request: Request,
        op: &str,
        tensor: &Bound<'_, PyAny>,
    ) -> PyResult<Py<PyAny>> {
        let (op, parts) = (op_named(op, self.queue.size())?, SparseParts::of(tensor)?);
        self.start(py, request, move |channel, call| {
            Ok(Output::Sparse(all_reduce_coo(channel, call, op, &parts.coo())?, parts.coo().dtype, parts.shape))
        })
    }

    fn reduce(
        &self,
        py: Python<'_>,
        request: Request,
        op: &str,
        root: usize,
        mut tensor: Tensor,
    ) -> PyResult<Py<PyAny>> {
        let reduction = self.reduction(py, op, tensor.dtype)?;
        self.dense(py, request, move |channel, call| channel.reduce(call, reduction, root, tensor.as_mut_slice()))
    }

    fn reduce_scatter(
        &self,
        py: Python<'_>,
        request: Request,
        op: &str,
        inputs: Vec<Tensor>,
        output: Tensor,
    ) -> PyResult<Py<PyAny>> {
        let reduction = self.reduction(py, op, output.dtype)?;
        self.moving(py, request, inputs, vec![output], move |channel, call, inputs, outputs| {
            channel.reduce_scatter(call, reduction, inputs, outputs[0])
        })
    }

    fn broadcast(&self, py: Python<'_>, request: Request, root: usize, tensor: Tensor) -> PyResult<Py<PyAny>> {
        self.moving(py, request, Vec::new(), vec![tensor], move |channel, call, _, tensors| {
            channel.broadcast(call, root, tensors)
        })
    }

    fn all_gather(&self, py: Python<'_>, request: Request, input: Tensor, outputs: Vec<Tensor>) -> PyResult<Py<PyAny>> {
        self.moving(py, request, vec![input], outputs, |channel, call, inputs, outputs| {
            channel.all_gather(call, inputs[0], outputs)
        })
    }

    fn all_to_all(
        &self,
        py: Python<'_>,
        request: Request,
        inputs: Vec<Tensor>,
        outputs: Vec<Tensor>,
    ) -> PyResult<Py<PyAny>> {
        self.moving(py, request, inputs, outputs, Channel::all_to_all)
    }

    fn barrier(&self, py: Python<'_>, request: Request) -> PyResult<Py<PyAny>> {
        self.dense(py, request, Channel::barrier)
    }

    fn send(&self, py: Python<'_>, peer: usize, tag: i64, tensor: Tensor) -> PyResult<Work> {
        let transfer = self.p2p.send(peer, tag, Box::new(tensor));
        transfer.map(|transfer| Work(Progress::Message(transfer))).map_err(|error| error.into_exception(py))
    }

    fn receive(&self, py: Python<'_>, peer: Option<usize>, tag: i64, tensor: Tensor) -> PyResult<Work> {
        let transfer = self.p2p.receive(peer, tag, Box::new(tensor));
        transfer.map(|transfer| Work(Progress::Message(transfer))).map_err(|error| error.into_exception(py))
    }

    fn set_timeout(&self, py: Python<'_>, timeout_s: f64) -> PyResult<()> {
        let timeout = duration(timeout_s)?;
        self.p2p.set_timeout(timeout);
        blocking(py, || self.queue.submit(move |channel| Ok(channel.set_timeout(timeout))).map(drop))
    }

    /// Leaves the group, after a short grace for background work unless `at_once`.
    fn shut_down(&self, py: Python<'_>, at_once: bool) {
        py.detach(|| {
            let grace = if at_once { Duration::ZERO } else { PARTING_GRACE };
            self.p2p.close(grace);
            self.queue.shut_down(grace);
        });
    }
}

impl Group {
    fn reduction(&self, py: Python<'_>, op: &str, dtype: DType) -> PyResult<Reduction> {
        Reduction::new(op_named(op, self.queue.size())?, dtype)
            .map_err(|error| collectives::Error::from(error).into_exception(py))
    }

    fn start(
        &self,
        py: Python<'_>,
        request: Request,
        collective: impl FnOnce(&mut Channel, Call<'_>) -> collectives::Result<Output> + Send + 'static,
    ) -> PyResult<Py<PyAny>> {
        let (is_background, job) = (request.is_background, request.job(collective)?);
        if is_background {
            let pending = self.queue.submit(job).map_err(|error| error.into_exception(py))?;
            Work(Progress::Collective(pending)).into_py_any(py)
        } else {
            blocking(py, || self.queue.run(job))?.into_object(py)
        }
    }

    fn dense(
        &self,
        py: Python<'_>,
        request: Request,
        collective: impl FnOnce(&mut Channel, Call<'_>) -> collectives::Result<()> + Send + 'static,
    ) -> PyResult<Py<PyAny>> {
        self.start(py, request, |channel, call| collective(channel, call).map(|()| Output::Nothing))
    }

    /// A collective that reads some tensors and writes others.
    fn moving(
        &self,
        py: Python<'_>,
        request: Request,
        inputs: Vec<Tensor>,
        mut outputs: Vec<Tensor>,
        collective: impl FnOnce(&mut Channel, Call<'_>, &[&[u8]], &mut [&mut [u8]]) -> collectives::Result<()>
        + Send
        + 'static,
    ) -> PyResult<Py<PyAny>> {
        self.dense(py, request, move |channel, call| {
            let inputs: Vec<_> = inputs.iter().map(|input| input.apart_from(&outputs)).collect();
            let inputs: Vec<&[u8]> = inputs.iter().map(Cow::as_ref).collect();
            collective(channel, call, &inputs, &mut outputs.iter_mut().map(Tensor::as_mut_slice).collect::<Vec<_>>())
        })
    }
}
