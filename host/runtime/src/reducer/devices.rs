//! What a reducer does for its CUDA devices, apart from the buckets.

use std::collections::HashMap;
use std::sync::Arc;

use bucketline_collectives::{Call, Channel};
use bucketline_cuda::{DeviceSlice, Event, Gpu, StreamId};

use super::Reducer;
use crate::stepping::{DeviceStep, in_step};
use crate::{Error, Result};

/// The memory of buckets that were not reduced in place although they could have been, as in the first step.
#[derive(Default)]
pub enum Surplus {
    #[default]
    None,
    InUse,
    /// It is free once these have come.
    Until(Vec<Event>),
}

pub struct Devices {
    pub gpus: Vec<Arc<Gpu>>,
    /// Whether buckets are reduced in the trainer's memory. That changes the arithmetic, so all ranks must want it.
    pub in_place: bool,
    pub surplus: Surplus,
    /// For each device, the description of its last broadcast.
    last_broadcasts: HashMap<usize, String>,
}

impl Devices {
    /// A collective call.
    pub fn connect(channel: &mut Channel, ordinals: &[usize], in_place: bool) -> bucketline_collectives::Result<Self> {
        let gpus = ordinals.iter().map(|&ordinal| Gpu::connect(channel, ordinal).map(Arc::new));
        let gpus: Vec<_> = gpus.collect::<Result<_, _>>()?;
        let in_place =
            !gpus.is_empty() && !channel.gather_messages(Call::named("setting up CUDA"), &in_place)?.contains(&false);
        Ok(Self { gpus, in_place, surplus: Surplus::None, last_broadcasts: HashMap::new() })
    }

    /// `streams` has the trainer's current one for each device.
    pub fn begin(&mut self, streams: &[StreamId], parameters: usize) -> Result<Arc<[DeviceStep]>> {
        let steps = self.gpus.iter().zip(streams).map(|(gpu, &stream)| DeviceStep::new(gpu, stream, parameters));
        let steps: Arc<[DeviceStep]> = steps.collect::<Result<_, _>>()?;
        match &self.surplus {
            Surplus::InUse => self.surplus = Surplus::Until(steps.iter().map(|step| step.origin.clone()).collect()),
            Surplus::Until(events) if events.iter().all(|event| event.is_done().unwrap_or(false)) => {
                self.surplus = Surplus::None;
                self.gpus.iter().try_for_each(|gpu| gpu.trim())?;
            }
            _ => {}
        }
        Ok(steps)
    }

    /// Keeps the trainer's next work, such as clearing its gradients, away from buckets that are summed in place.
    pub fn hold_back(&self, streams: impl Iterator<Item = StreamId>) -> Result<()> {
        let mut in_use = self.gpus.iter().zip(streams).filter(|_| self.in_place);
        Ok(in_use.try_for_each(|(gpu, stream)| gpu.order_after_all(stream))?)
    }
}

impl Reducer {
    /// The model's devices, in the order of their numbers.
    pub fn gpus(&self) -> &[Arc<Gpu>] {
        &self.devices.gpus
    }

    /// Queues the copying of `root`'s `tensors`, on the device of that `number`, to every rank, between steps. The host
    /// waits for the other ranks only if the tensors' lengths are not those of the last time.
    pub fn broadcast_on_device(
        &mut self,
        what: &str,
        root: usize,
        number: usize,
        tensors: &[DeviceSlice],
    ) -> Result<()> {
        let Devices { gpus, last_broadcasts, .. } = &mut self.devices;
        let gpu = gpus.get(number).ok_or_else(|| Error::Misuse(format!("the model has no device {number}")))?;
        let name = format!("step {}, broadcast of {what}", self.next_step);
        let lengths: Vec<_> = tensors.iter().map(DeviceSlice::bytes).collect();
        let about = format!("on CUDA, from rank {root}, {lengths:?} bytes");
        let is_as_before = last_broadcasts.insert(number, about.clone()).as_ref() == Some(&about);
        let call = name.clone();
        let compare = move |channel: &mut Channel| {
            in_step(channel, |channel| channel.barrier(Call { name: &call, about: &about }))
        };
        if is_as_before { self.queue.submit(compare).map(drop) } else { self.queue.run(compare) }?;
        gpu.broadcast(&name, root, tensors).or_else(|error| self.queue.run(|channel| Err(channel.fail(error))))?;
        Ok(())
    }
}
