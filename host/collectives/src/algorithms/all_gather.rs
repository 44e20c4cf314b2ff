//! All-gather, where each rank may bring a different length.

use super::chunks;
use crate::hosts::Route;
use crate::shm::SLOT_BYTES;
use crate::stream::{Sink, Source};
use crate::{Call, Channel, Error, Result};

impl Channel {
    /// Leaves rank `r`'s `input` in `outputs[r]` on every rank.
    pub fn all_gather(&mut self, call: Call<'_>, input: &[u8], outputs: &mut [&mut [u8]]) -> Result<()> {
        self.check_one_each("output", outputs.len())?;
        let rank = self.rank();
        if outputs[rank].len() != input.len() {
            return Err(Error::Invalid(format!("{}: output {rank} is not the size of this rank's input", call.name)));
        }
        let sinks = outputs.iter_mut().map(|output| Sink::new([&mut **output]));
        let mut sinks: Vec<_> = sinks.collect();
        sinks[rank] = Sink::default();
        self.all_gather_streams(call, Source::new([input]), sinks)?;
        outputs[rank].copy_from_slice(input);
        Ok(())
    }

    /// Streams `source` into this rank's sink on every other rank. A rank's own sink is ignored.
    pub fn all_gather_streams(
        &mut self,
        call: Call<'_>,
        mut source: Source<'_>,
        mut sinks: Vec<Sink<'_>>,
    ) -> Result<()> {
        let mut lengths: Vec<usize> = sinks.iter().map(Sink::len).collect();
        lengths[self.rank()] = source.len();
        self.begin(call, format_args!("{lengths:?} bytes"))?;
        if self.spans_hosts() {
            return self.spread(Route::ToAll(&lengths), source, &mut sinks);
        }
        self.count_sent_to_all(source.len());
        for _ in chunks(lengths.into_iter().max().unwrap_or(0), SLOT_BYTES) {
            source.pour(self.boxes().1);
            self.exchange()?;
            let (peers, inbox) = (self.peers(), self.boxes().0);
            peers.for_each(|peer| sinks[peer].fill(inbox.from(peer)));
        }
        Ok(())
    }
}
