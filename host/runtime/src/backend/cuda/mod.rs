//! A CUDA device as a backend. Its calls only queue work, and must be made on the trainer's thread.

mod buffers;
mod later;
mod policy;
mod squares;

use std::ops::Range;
use std::sync::Arc;

use bucketline_collectives as collectives;
use bucketline_core::plan::Bucket;
use bucketline_core::{DType, Misuse, Parameter};
use bucketline_cuda::{DeviceCoo, Event, Gpu, StreamId};
use bucketline_kernels::Sketch;

use self::buffers::{Dense, Sparse};
use self::later::{DeviceStep, Overflows, StepEvents};
use super::interface::*;
use crate::{Gradient, Result, Trainer};

/// The memory of buckets that were not reduced in place although they could have been, as in the first step.
enum Surplus {
    None,
    InUse,
    /// It is free once this has come.
    Until(Event),
}

pub struct Cuda {
    gpu: Arc<Gpu>,
    /// Its place among the model's devices.
    number: usize,
    /// Whether buckets are reduced in the trainer's memory.
    in_place: bool,
    surplus: Surplus,
    /// The latest step, with the trainer's stream in it.
    step: Option<(DeviceStep, StreamId)>,
    /// The start of the last backward that ended well.
    last_origin: Option<Event>,
}

impl Cuda {
    pub fn new(gpu: Arc<Gpu>, number: usize, in_place: bool) -> Self {
        Self { gpu, number, in_place, surplus: Surplus::None, step: None, last_origin: None }
    }

    fn step(&self) -> Result<&(DeviceStep, StreamId)> {
        Ok(self.step.as_ref().ok_or(Misuse::NoStep)?)
    }

    fn stream_of(&self, trainer: &dyn Trainer) -> Result<StreamId> {
        Ok(*trainer.streams().get(self.number).ok_or(Misuse::NoDevice(self.number))?)
    }
}

impl Backend for Cuda {
    fn begin_step(&mut self, trainer: &dyn Trainer, parameters: usize) -> Result<()> {
        let (gpu, stream) = (Arc::clone(&self.gpu), self.stream_of(trainer)?);
        gpu.check()?;
        let (origin, overflows) = (gpu.mark(stream)?, gpu.words(parameters)?);
        match &self.surplus {
            Surplus::InUse => self.surplus = Surplus::Until(origin.clone()),
            Surplus::Until(event) if event.is_done().unwrap_or(false) => {
                self.surplus = Surplus::None;
                gpu.trim()?;
            }
            _ => {}
        }
        self.step = Some((DeviceStep { gpu, origin, overflows, parameters }, stream));
        Ok(())
    }

    fn open_dense(&mut self, bucket: &Arc<Bucket>, purpose: Purpose<'_>) -> Result<Box<dyn DenseBuffer>> {
        let memory = if let Purpose::Backward(_, memory) = purpose { memory } else { None };
        if self.in_place && matches!(purpose, Purpose::Tail(_)) {
            self.surplus = Surplus::InUse;
        }
        Ok(Box::new(Dense::new(self.step()?.0.clone(), bucket, memory)))
    }

    fn open_sparse(&mut self, bucket: &Arc<Bucket>, parameters: &[Parameter]) -> Result<Box<dyn SparseBuffer>> {
        Ok(Box::new(Sparse::new(self.step()?.0.clone(), bucket, parameters)))
    }

    fn inspect(&mut self, parameters: &[usize], dtype: DType, trainer: &mut dyn Trainer) -> Result<Vec<usize>> {
        let mut tensors = Vec::new();
        trainer.read(parameters, false, &mut |parameter, gradient| {
            if let Some(
                Gradient::DeviceDense(values) | Gradient::DeviceSparse(DeviceCoo { parts: Some((_, values)), .. }),
            ) = gradient
            {
                tensors.push((values.clone(), parameter));
            }
            Ok(())
        })?;
        self.gpu.watch_for_overflow(dtype, &tensors, &self.step()?.0.overflows)?;
        Ok(Vec::new())
    }

    /// It fails while the trainer captures a CUDA graph. A broken device is left for the step to report.
    fn sketch(&self, dtype: DType, runs: &[(Gradient<'_>, Range<usize>)]) -> Option<Box<dyn Later<Vec<Sketch>>>> {
        let runs = runs.iter().map(|(tensor, bytes)| match tensor {
            Gradient::DeviceDense(values) => Some((*values, bytes.clone())),
            _ => None,
        });
        let runs: Vec<_> = runs.collect::<Option<_>>()?;
        Some(Box::new((self.gpu.sketch(dtype, &runs).ok()?, runs.len())))
    }

    fn end_backward(&mut self, trainer: &dyn Trainer) -> Result<Option<Box<dyn Later<StepTimes>>>> {
        let (step, stream) = (self.step()?.0.clone(), self.stream_of(trainer)?);
        let (end, last_origin) = (self.gpu.mark(stream)?, self.last_origin.replace(step.origin.clone()));
        self.step = Some((step.clone(), stream));
        Ok(Some(Box::new(StepEvents { step, end, last_origin })))
    }

    fn find_overflows(&self) -> Result<Option<Box<dyn Later<Vec<usize>>>>> {
        let (step, stream) = self.step()?.clone();
        self.gpu.order_after_all(stream)?;
        Ok(Some(Box::new(Overflows { step, done: self.gpu.mark(stream)? })))
    }

    fn confirm(&self, step: u64) -> collectives::Result<()> {
        self.gpu.confirm(&format!("step {step}, confirmation"))
    }

    fn hold_trainer_back(&self) -> Result<()> {
        Ok(self.step.iter().filter(|_| self.in_place).try_for_each(|(_, stream)| self.gpu.order_after_all(*stream))?)
    }
}
