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

    /// The same in the same rounds, with `details` that rank 0 alone gets. The other ranks' list of them is empty, and
    /// they cross only the links to the host of rank 0.
    pub fn gather_with_details<M: Serialize + DeserializeOwned, D: Serialize + DeserializeOwned>(
        &mut self,
        call: Call<'_>,
        message: &M,
        details: &D,
    ) -> Result<(Vec<M>, Vec<D>)> {
        self.begin(call, format_args!(""))?;
        self.exchange_with_details(message, details)
    }

    /// [`Channel::gather_messages`] within a collective that has begun.
    pub(crate) fn exchange_messages<M: Serialize + DeserializeOwned>(&mut self, message: &M) -> Result<Vec<M>> {
        Ok(self.exchange_with_details(message, &())?.0)
    }

    fn exchange_with_details<M: Serialize + DeserializeOwned, D: Serialize + DeserializeOwned>(
        &mut self,
        message: &M,
        details: &D,
    ) -> Result<(Vec<M>, Vec<D>)> {
        let garbled = |error: postcard::Error| Error::Internal(format!("a message between ranks is garbled: {error}"));
        let body = postcard::to_stdvec(message).map_err(|error| self.fail(garbled(error)))?;
        let for_all = body.len();
        let body = postcard::to_extend(details, body).map_err(|error| self.fail(garbled(error)))?;
        let bodies =
            if self.spans_hosts() { self.open_stage_with_details(&body, for_all) } else { self.gather_on_host(&body) }?;
        let (mut messages, mut all_details) = (Vec::with_capacity(bodies.len()), Vec::new());
        for body in &bodies {
            let (message, rest) = postcard::take_from_bytes(body).map_err(|error| self.fail(garbled(error)))?;
            messages.push(message);
            if self.rank() == 0 {
                all_details.push(postcard::from_bytes(rest).map_err(|error| self.fail(garbled(error)))?);
            }
        }
        Ok((messages, all_details))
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
