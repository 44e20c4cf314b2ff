//! All-gather of small structured values whose lengths no other rank knows.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Channel;
use crate::{Call, Error, Result};

impl Channel {
    /// Returns every rank's `message`, in rank order. It takes one round unless a message is longer than a slot.
    pub fn gather_messages<M: Serialize + DeserializeOwned>(&mut self, call: Call<'_>, message: &M) -> Result<Vec<M>> {
        self.end.begin(call, format_args!(""))?;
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
        self.end.begin(call, format_args!(""))?;
        self.exchange_with_details(message, details)
    }

    /// [`Channel::gather_messages`] within a collective that has begun.
    pub(super) fn exchange_messages<M: Serialize + DeserializeOwned>(&mut self, message: &M) -> Result<Vec<M>> {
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
        let bodies = self.algorithms.gather_bodies(&mut self.end, &body, for_all)?;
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
}
