//! Copies one rank's tensors to all, between steps.

use std::sync::Arc;

use bucketline_collectives::{Call, Channel, ChannelQueue, Result};
use bucketline_cuda::{DeviceSlice, Gpu, Interval};

use crate::exchange::{fail, in_step};

/// One of a model's CUDA devices.
pub struct DeviceBroadcasts {
    pub gpu: Arc<Gpu>,
    /// The description of its last broadcast.
    last: String,
}

impl DeviceBroadcasts {
    pub fn new(gpu: Gpu) -> Self {
        Self { gpu: Arc::new(gpu), last: String::new() }
    }

    /// The host waits for the other ranks only if the tensors' lengths are not those of the last time.
    pub fn broadcast(
        &mut self,
        queue: &ChannelQueue,
        name: &str,
        root: usize,
        tensors: &[DeviceSlice],
    ) -> Result<Vec<Interval>> {
        let lengths: Vec<_> = tensors.iter().map(DeviceSlice::bytes).collect();
        let (call, about) = (name.to_owned(), format!("on CUDA, from rank {root}, {lengths:?} bytes"));
        let is_as_before = std::mem::replace(&mut self.last, about.clone()) == about;
        let compare = move |channel: &mut Channel| {
            in_step(channel, |channel| channel.barrier(Call { name: &call, about: &about }))
        };
        if is_as_before { queue.submit(compare).map(drop) } else { queue.run(compare) }?;
        self.gpu.broadcast(name, root, tensors).map_err(|error| fail(queue, error))
    }
}
