//! All-gather of small structured values whose lengths no other rank knows.

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::shm::SLOT_BYTES;
use crate::stream::Source;
use crate::{Call, Channel, Error, Result};

impl Channel {
    /// Returns every rank's `message`, in rank order. It takes one round unless a message is longer than a slot.
    pub fn gather_messages<M: Serialize + DeserializeOwned>(&mut self, call: Call<'_>, message: &M) -> Result<Vec<M>> {
        self.begin(call, format_args!(""))?;
        self.exchange_messages(message)
    }

    /// The same, within a collective that has begun.
    pub(crate) fn exchange_messages<M: Serialize + DeserializeOwned>(&mut self, message: &M) -> Result<Vec<M>> {
        let garbled = |error: postcard::Error| Error::Internal(format!("a message between ranks is garbled: {error}"));
        let body = postcard::to_stdvec(message).map_err(|error| self.fail(garbled(error)))?;
        let bodies = if self.spans_hosts() { self.open_stage(&body) } else { self.gather_on_host(&body) }?;
        let messages = bodies.iter().map(|bytes| postcard::from_bytes(bytes)).collect::<Result<_, _>>();
        messages.map_err(|error| self.fail(garbled(error)))
    }

    /// The `body` of each rank on this host, in rank order.
    pub(crate) fn gather_on_host(&mut self, body: &[u8]) -> Result<Vec<Vec<u8>>> {
        let (board, prefix) = (Arc::clone(self.board()), body.len().to_le_bytes());
        let mut source = Source::new([&prefix, body]);
        // For each rank, the bytes so far and the number still to come.
        let mut incoming: Vec<(Vec<u8>, Option<usize>)> = vec![Default::default(); board.neighbours().len()];
        while incoming.iter().any(|(_, left)| *left != Some(0)) {
            source.pour(self.boxes().1);
            if board.spans_hosts() { self.round() } else { self.exchange() }?;
            let inbox = self.boxes().0;
            for (&rank, (bytes, left)) in board.neighbours().iter().zip(&mut incoming) {
                let slot = inbox.from(rank);
                let (wanted, start) = left.map_or_else(
                    || (bytemuck::pod_read_unaligned(&slot[..prefix.len()]), prefix.len()),
                    |left| (left, 0),
                );
                let here = wanted.min(SLOT_BYTES - start);
                bytes.extend_from_slice(&slot[start..start + here]);
                *left = Some(wanted - here);
            }
        }
        Ok(incoming.into_iter().map(|(bytes, _)| bytes).collect())
    }
}
