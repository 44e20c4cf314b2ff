//! Broadcast, of any number of buffers at once.

use super::chunks;
use crate::hosts::Route;
use crate::shm::SLOT_BYTES;
use crate::stream::{Sink, Source};
use crate::{Call, Channel, Result};

impl Channel {
    /// Copies `root`'s buffers over every other rank's. They are packed into chunks, so many small ones cost as few
    /// rounds as one large one, and no more memory than a slot.
    pub fn broadcast(&mut self, call: Call<'_>, root: usize, buffers: &mut [&mut [u8]]) -> Result<()> {
        self.check_root(root)?;
        let len = buffers.iter().map(|buffer| buffer.len()).sum();
        self.begin(call, format_args!("from rank {root}, {len} bytes"))?;
        let (mut source, mut sink) = if self.rank() == root {
            (Source::new(buffers.iter().map(|buffer| &**buffer)), Sink::default())
        } else {
            (Source::default(), Sink::new(buffers.iter_mut().map(|buffer| &mut **buffer)))
        };
        if self.spans_hosts() {
            let mut sinks: Vec<_> = (0..self.size()).map(|_| Sink::default()).collect();
            sinks[root] = sink;
            return self.spread(Route::FromRoot { root, len }, source, &mut sinks);
        }
        self.count_sent_to_all(source.len());
        for _ in chunks(len, SLOT_BYTES) {
            source.pour(self.boxes().1);
            self.exchange()?;
            sink.fill(self.boxes().0.from(root));
        }
        Ok(())
    }
}
