//! Exchanges among the ranks of one host, which continue the collective before them.

use super::chunks;
use crate::shm::{Inbox, SLOT_BYTES};
use crate::stream::{Sink, Source};
use crate::{Channel, Result};

impl Channel {
    /// The ranks of this host in ascending order. The first is its leader.
    pub fn local_ranks(&self) -> &[usize] {
        self.board().neighbours()
    }

    /// One round among this host's ranks, with no copy. `write` fills the first `len` bytes of this rank's slot, which
    /// has [`SLOT_BYTES`]. The result shows the slots of all of them.
    pub fn share_on_host(&mut self, len: usize, write: impl FnOnce(&mut [u8])) -> Result<Inbox<'_>> {
        write(&mut self.boxes().1[..len]);
        self.bytes_sent += (len * (self.local_ranks().len() - 1)) as u64;
        self.round()?;
        Ok(self.boxes().0)
    }

    /// Streams `source` into this rank's sink on the leader of its host. That leader passes a sink for each of the
    /// [`Channel::local_ranks`] after itself, and sends nothing. All pass the length of the `longest` source.
    pub fn gather_on_leader(&mut self, longest: usize, mut source: Source<'_>, mut sinks: Vec<Sink<'_>>) -> Result<()> {
        let senders = self.local_ranks()[1..].to_vec();
        self.bytes_sent += source.len() as u64;
        for _ in chunks(longest, SLOT_BYTES) {
            source.pour(self.boxes().1);
            self.round()?;
            let inbox = self.boxes().0;
            sinks.iter_mut().zip(&senders).for_each(|(sink, &rank)| sink.fill(inbox.from(rank)));
        }
        Ok(())
    }
}
