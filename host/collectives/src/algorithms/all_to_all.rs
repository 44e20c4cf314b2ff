//! All-to-all with any lengths. Gather and scatter are the cases where most lengths are zero.

use super::{chunks, piece_bytes};
use crate::hosts::Route;
use crate::stream::{Sink, Source};
use crate::{Call, Channel, Error, Result};

impl Channel {
    /// Leaves rank `a`'s `inputs[b]` in rank `b`'s `outputs[a]`.
    pub fn all_to_all(&mut self, call: Call<'_>, inputs: &[&[u8]], outputs: &mut [&mut [u8]]) -> Result<()> {
        self.check_one_each("input", inputs.len())?;
        self.check_one_each("output", outputs.len())?;
        let sent: Vec<usize> = inputs.iter().map(|input| input.len()).collect();
        let expected: Vec<usize> = outputs.iter().map(|output| output.len()).collect();
        // No one rank knows all the lengths, so they are shared first, and all ranks find the same fault.
        let lengths = self.gather_messages(call, &(sent, expected))?;
        for (from, (sent, _)) in lengths.iter().enumerate() {
            for (to, (_, expected)) in lengths.iter().enumerate() {
                if sent[to] != expected[from] {
                    return Err(Error::Mismatch(format!(
                        "in {}, rank {from} sends {} bytes to rank {to}, which expects {}",
                        call.name, sent[to], expected[from]
                    )));
                }
            }
        }
        let rank = self.rank();
        outputs[rank].copy_from_slice(inputs[rank]);
        let sources = inputs.iter().map(|&input| Source::new([input])).collect();
        let sinks = outputs.iter_mut().map(|output| Sink::new([&mut **output])).collect();
        self.all_to_all_streams(&|from, to| lengths[from].0[to], sources, sinks)
    }

    /// Continues the [`Channel::gather_messages`] just before it, in which the ranks have agreed on the `length` from
    /// each rank to each. A rank's own source and sink are ignored.
    pub fn all_to_all_streams(
        &mut self,
        length: &dyn Fn(usize, usize) -> usize,
        mut sources: Vec<Source<'_>>,
        mut sinks: Vec<Sink<'_>>,
    ) -> Result<()> {
        let route = Route::Pairs(length);
        if self.spans_hosts() {
            return self.relay(route, &mut sources, &mut sinks);
        }
        let (rank, piece, longest) = (self.rank(), piece_bytes(self.size()), route.longest(self.size()));
        self.bytes_sent += self.peers().map(|peer| sources[peer].len() as u64).sum::<u64>();
        for _ in chunks(longest, piece) {
            let (peers, outbox) = (self.peers(), self.boxes().1);
            peers.for_each(|peer| sources[peer].pour(&mut outbox[peer * piece..][..piece]));
            self.exchange()?;
            let (peers, inbox) = (self.peers(), self.boxes().0);
            peers.for_each(|peer| sinks[peer].fill(&inbox.from(peer)[rank * piece..][..piece]));
        }
        Ok(())
    }
}
