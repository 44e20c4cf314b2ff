//! The collectives that only move bytes.

use super::Channel;
use crate::chunks::chunks;
use crate::shm::{PeerSlots, SLOT_BYTES};
use crate::stream::{Sink, Source};
use crate::{Call, Error, Result};

impl Channel {
    /// Copies `root`'s buffers over every other rank's. They are packed into chunks, so many small ones cost as few
    /// rounds as one large one, and no more memory than a slot.
    pub fn broadcast(&mut self, call: Call<'_>, root: usize, buffers: &mut [&mut [u8]]) -> Result<()> {
        self.check_root(root)?;
        let len = buffers.iter().map(|buffer| buffer.len()).sum();
        self.end.begin(call, format_args!("from rank {root}, {len} bytes"))?;
        let (source, sink) = if self.rank() == root {
            (Source::new(buffers.iter().map(|buffer| &**buffer)), Sink::default())
        } else {
            (Source::default(), Sink::new(buffers.iter_mut().map(|buffer| &mut **buffer)))
        };
        self.algorithms.broadcast(&mut self.end, root, len, source, sink)
    }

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
    pub fn all_gather_streams(&mut self, call: Call<'_>, source: Source<'_>, sinks: Vec<Sink<'_>>) -> Result<()> {
        let mut lengths: Vec<usize> = sinks.iter().map(Sink::len).collect();
        lengths[self.rank()] = source.len();
        self.end.begin(call, format_args!("{lengths:?} bytes"))?;
        self.algorithms.all_gather(&mut self.end, &lengths, source, sinks)
    }

    /// Leaves rank `a`'s `inputs[b]` in rank `b`'s `outputs[a]`. Gather and scatter are the cases where most
    /// lengths are zero.
    pub fn all_to_all(&mut self, call: Call<'_>, inputs: &[&[u8]], outputs: &mut [&mut [u8]]) -> Result<()> {
        self.check_one_each("input", inputs.len())?;
        self.check_one_each("output", outputs.len())?;
        let sources = inputs.iter().map(|&input| Source::new([input])).collect();
        let sinks = outputs.iter_mut().map(|output| Sink::new([&mut **output])).collect();
        self.all_to_all_of_any_lengths(call, sources, sinks)?;
        outputs[self.rank()].copy_from_slice(inputs[self.rank()]);
        Ok(())
    }

    /// The same for streams, of which there is one for each rank. A rank's own source and sink are equally long, and
    /// are left alone.
    pub fn all_to_all_of_any_lengths(
        &mut self,
        call: Call<'_>,
        sources: Vec<Source<'_>>,
        sinks: Vec<Sink<'_>>,
    ) -> Result<()> {
        let sent: Vec<usize> = sources.iter().map(Source::len).collect();
        let expected: Vec<usize> = sinks.iter().map(Sink::len).collect();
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
        self.all_to_all_streams(&|from, to| lengths[from].0[to], sources, sinks)
    }

    /// Continues the [`Channel::gather_messages`] just before it, in which the ranks have agreed on the `length` from
    /// each rank to each. A rank's own source and sink are ignored.
    pub fn all_to_all_streams(
        &mut self,
        length: &dyn Fn(usize, usize) -> usize,
        sources: Vec<Source<'_>>,
        sinks: Vec<Sink<'_>>,
    ) -> Result<()> {
        self.algorithms.all_to_all(&mut self.end, length, sources, sinks)
    }

    /// Continues the collective before it by one round among this host's ranks, with no copy. `write` fills the first
    /// `len` bytes of this rank's slot, which has [`SLOT_BYTES`]. The result shows the slots of all of them.
    pub fn share_on_host(&mut self, len: usize, write: impl FnOnce(&mut [u8])) -> Result<PeerSlots<'_>> {
        write(&mut self.end.slots().1[..len]);
        self.end.bytes_sent += (len * (self.local_ranks().len() - 1)) as u64;
        self.end.round()?;
        Ok(self.end.slots().0)
    }

    /// Continues the collective before it, and streams `source` to the leader of this host. That leader sends nothing,
    /// and passes a sink for each of the [`Channel::local_ranks`] after itself. All pass the length of the `longest`
    /// source.
    pub fn gather_on_leader(&mut self, longest: usize, mut source: Source<'_>, mut sinks: Vec<Sink<'_>>) -> Result<()> {
        let senders = self.local_ranks()[1..].to_vec();
        self.end.bytes_sent += source.len() as u64;
        for _ in chunks(longest, SLOT_BYTES) {
            source.copy_to(self.end.slots().1);
            self.end.round()?;
            let peer_slots = self.end.slots().0;
            sinks.iter_mut().zip(&senders).for_each(|(sink, &rank)| sink.fill(peer_slots.from(rank)));
        }
        Ok(())
    }
}
