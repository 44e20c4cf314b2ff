//! Reductions whose result goes to one rank, or in parts to each.

use bucketline_kernels::{Operand, Reduction};

use super::{chunks, piece_bytes};
use crate::hosts::Tensors;
use crate::shm::SLOT_BYTES;
use crate::{Call, Channel, Error, Result};

impl Channel {
    /// Replaces `data` on `root` with the reduction over all ranks, and leaves it as it is elsewhere.
    pub fn reduce(&mut self, call: Call<'_>, reduction: Reduction, root: usize, data: &mut [u8]) -> Result<()> {
        self.check_root(root)?;
        self.begin(call, format_args!("{reduction} to rank {root}, {} bytes", data.len()))?;
        if self.spans_hosts() {
            return self.reduce_in_one_stage(reduction, Some(root), data);
        }
        let is_root = self.rank() == root;
        self.bytes_sent += if is_root { 0 } else { data.len() as u64 };
        self.reduce_directly(reduction, data, !is_root, is_root)
    }

    /// Each rank that `sends` posts all its data, and each that `keeps` reduces all of it: one round a chunk.
    pub(super) fn reduce_directly(
        &mut self,
        reduction: Reduction,
        data: &mut [u8],
        sends: bool,
        keeps: bool,
    ) -> Result<()> {
        for chunk in chunks(data.len(), SLOT_BYTES) {
            let own = &mut data[chunk];
            if sends {
                self.boxes().1[..own.len()].copy_from_slice(own);
            }
            self.exchange()?;
            if keeps {
                let (rank, peers, inbox) = (self.rank(), self.peers(), self.boxes().0);
                let mut operands: Vec<_> = peers.map(|peer| Operand::In(&inbox.from(peer)[..own.len()])).collect();
                operands.insert(rank, Operand::InOut(own));
                reduction.apply(&mut operands);
            }
        }
        Ok(())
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
        let (rank, piece) = (self.rank(), piece_bytes(self.size()));
        if inputs[rank].len() != output.len() {
            return Err(Error::Invalid(format!("{}: the output is not the size of input {rank}", call.name)));
        }
        let lengths: Vec<usize> = inputs.iter().map(|input| input.len()).collect();
        self.begin(call, format_args!("{reduction}, {lengths:?} bytes"))?;
        if self.spans_hosts() {
            self.open_stage(&[])?;
            return self.reduce_pieces(reduction, Tensors::Scattered(inputs, output));
        }
        self.bytes_sent += self.peers().map(|peer| lengths[peer] as u64).sum::<u64>();

        for chunk in chunks(lengths.iter().copied().max().unwrap_or(0), piece) {
            let part_of = |rank: usize| chunk.start.min(lengths[rank])..chunk.end.min(lengths[rank]);
            let (peers, outbox) = (self.peers(), self.boxes().1);
            for peer in peers {
                outbox[peer * piece..][..part_of(peer).len()].copy_from_slice(&inputs[peer][part_of(peer)]);
            }
            self.exchange()?;
            let (peers, inbox, own) = (self.peers(), self.boxes().0, part_of(rank));
            let mut operands: Vec<_> =
                peers.map(|peer| Operand::In(&inbox.from(peer)[rank * piece..][..own.len()])).collect();
            operands.insert(rank, Operand::In(&inputs[rank][own.clone()]));
            operands.push(Operand::Out(&mut output[own]));
            reduction.apply(&mut operands);
        }
        Ok(())
    }
}
