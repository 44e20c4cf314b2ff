//! The collectives that combine the ranks' values.

use bucketline_kernels::Reduction;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Channel;
use crate::{Call, Error, Result, Segment, SharedPlan};

impl Channel {
    /// Replaces `data` with the reduction over all ranks. Every rank gets the same bits.
    pub fn all_reduce(&mut self, call: Call<'_>, reduction: Reduction, data: &mut [u8]) -> Result<()> {
        self.end.begin(call, format_args!("{reduction}, {} bytes", data.len()))?;
        self.algorithms.all_reduce(&mut self.end, reduction, data)
    }

    /// Reduces equally long segments; on one host in two rounds, with no copy. Each rank first sends a `message`.
    /// `decide` must make the same plan on every rank from all of them, with ranges that do not overlap. Returns the
    /// messages.
    pub fn all_reduce_shared<M: Serialize + DeserializeOwned>(
        &mut self,
        call: Call<'_>,
        segment: &mut Segment,
        message: M,
        decide: impl FnOnce(&[M]) -> Result<SharedPlan>,
    ) -> Result<Vec<M>> {
        self.end.begin(call, format_args!("{} bytes", segment.bytes().len()))?;
        let loan = self.algorithms.lend(segment);
        let (loans, messages): (Vec<_>, Vec<M>) = self.exchange_messages(&(loan, message))?.into_iter().unzip();
        self.algorithms.all_reduce_shared(&mut self.end, decide(&messages)?, segment, loans)?;
        Ok(messages)
    }

    /// Replaces `data` on `root` with the reduction over all ranks, and leaves it as it is elsewhere.
    pub fn reduce(&mut self, call: Call<'_>, reduction: Reduction, root: usize, data: &mut [u8]) -> Result<()> {
        self.check_root(root)?;
        self.end.begin(call, format_args!("{reduction} to rank {root}, {} bytes", data.len()))?;
        self.algorithms.reduce(&mut self.end, reduction, root, data)
    }

    /// Leaves in `output` on rank `r` the reduction of every rank's `inputs[r]`.
    pub fn reduce_scatter(
        &mut self,
        call: Call<'_>,
        reduction: Reduction,
        inputs: &[&[u8]],
        output: &mut [u8],
    ) -> Result<()> {
        self.check_one_each("input", inputs.len())?;
        let rank = self.rank();
        if inputs[rank].len() != output.len() {
            return Err(Error::Invalid(format!("{}: the output is not the size of input {rank}", call.name)));
        }
        let lengths: Vec<usize> = inputs.iter().map(|input| input.len()).collect();
        self.end.begin(call, format_args!("{reduction}, {lengths:?} bytes"))?;
        self.algorithms.reduce_scatter(&mut self.end, reduction, inputs, output)
    }
}
