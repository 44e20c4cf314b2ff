//! All-reduce of memory that only its own rank can see.

use std::ops::Range;

use bucketline_kernels::{Operand, Reduction};

use super::{chunks, piece_bytes, share};
use crate::{Call, Channel, Result};

/// Up to this many bytes read by a rank, saving a round is worth more than sharing out the work.
const DIRECT_BYTES: usize = 32 << 10;

impl Channel {
    /// Replaces `data` with the reduction over all ranks. Every rank gets the same bits.
    pub fn all_reduce(&mut self, call: Call<'_>, reduction: Reduction, data: &mut [u8]) -> Result<()> {
        self.begin(call, format_args!("{reduction}, {} bytes", data.len()))?;
        if self.spans_hosts() {
            return self.reduce_in_one_stage(reduction, None, data);
        }
        if data.len() * (self.size() - 1) <= DIRECT_BYTES {
            self.count_sent_to_all(data.len());
            return self.reduce_directly(reduction, data, self.size() > 1, self.size() > 1);
        }
        self.reduce_scatter_and_gather(reduction, data)
    }

    /// Each rank reduces its share of a chunk, and leaves the result in the pieces that it read the inputs from, where
    /// their owners find it a round later. Writing to lines that this core has just read is a third faster than to others.
    fn reduce_scatter_and_gather(&mut self, reduction: Reduction, data: &mut [u8]) -> Result<()> {
        let (rank, size, piece) = (self.rank(), self.size(), piece_bytes(self.size()));
        let mut previous: Range<usize> = 0..0;
        for chunk in chunks(data.len(), piece * size).chain(std::iter::once(0..0)) {
            let own = share(&chunk, rank, size);
            let (peers, outbox) = (self.peers(), self.boxes().1);
            for peer in peers {
                let theirs = &data[share(&chunk, peer, size)];
                outbox[peer * piece..][..theirs.len()].copy_from_slice(theirs);
            }
            self.bytes_sent += (chunk.len() + own.len() * (size - 2)) as u64;
            self.exchange()?;

            let (peers, outbox) = (self.peers(), self.boxes().1);
            for peer in peers {
                let reduced = &mut data[share(&previous, peer, size)];
                reduced.copy_from_slice(&outbox[peer * piece..][..reduced.len()]);
            }
            let mut operands: Vec<_> =
                self.own_pieces(piece).map(|piece| Operand::InOut(&mut piece[..own.len()])).collect();
            operands.insert(rank, Operand::InOut(&mut data[own]));
            reduction.apply(&mut operands);
            previous = chunk;
        }
        Ok(())
    }
}
