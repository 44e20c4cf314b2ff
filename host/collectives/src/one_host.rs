//! The collectives among ranks that all share memory. Reductions combine the ranks in order, whatever an element's
//! offset.

use std::ops::Range;

use bucketline_kernels::{Operand, Reduction};

use crate::algorithms::{Algorithms, SharedPlan};
use crate::chunks::{chunks, longest_pair, piece_bytes, share};
use crate::endpoint::Endpoint;
use crate::shm::{Loan, PeerSegments, SLOT_BYTES};
use crate::stream::{Sink, Source};
use crate::{Error, Result, Segment, cores};

/// Up to this many bytes read by a rank, saving a round is worth more than sharing out the work.
const DIRECT_BYTES: usize = 32 << 10;

#[derive(Default)]
pub struct OneHost {
    peer_segments: PeerSegments,
}

impl Algorithms for OneHost {
    fn barrier(&self, end: &mut Endpoint) -> Result<()> {
        end.round()
    }

    fn gather_bodies(&self, end: &mut Endpoint, body: &[u8], _: usize) -> Result<Vec<Vec<u8>>> {
        end.gather_on_host(body)
    }

    fn broadcast(&self, end: &mut Endpoint, root: usize, len: usize, mut source: Source, mut sink: Sink) -> Result<()> {
        end.count_sent_to_all(source.len());
        for _ in chunks(len, SLOT_BYTES) {
            source.copy_to(end.slots().1);
            end.round()?;
            sink.fill(end.slots().0.from(root));
        }
        Ok(())
    }

    fn all_gather(
        &self,
        end: &mut Endpoint,
        lengths: &[usize],
        mut source: Source,
        mut sinks: Vec<Sink>,
    ) -> Result<()> {
        end.count_sent_to_all(source.len());
        for _ in chunks(lengths.iter().copied().max().unwrap_or(0), SLOT_BYTES) {
            source.copy_to(end.slots().1);
            end.round()?;
            let (peers, peer_slots) = (end.peers(), end.slots().0);
            peers.for_each(|peer| sinks[peer].fill(peer_slots.from(peer)));
        }
        Ok(())
    }

    fn all_to_all(
        &self,
        end: &mut Endpoint,
        length: &dyn Fn(usize, usize) -> usize,
        mut sources: Vec<Source>,
        mut sinks: Vec<Sink>,
    ) -> Result<()> {
        let (rank, piece, longest) = (end.rank(), piece_bytes(end.size()), longest_pair(end.size(), length));
        end.bytes_sent += end.peers().map(|peer| sources[peer].len() as u64).sum::<u64>();
        for _ in chunks(longest, piece) {
            let (peers, own_slot) = (end.peers(), end.slots().1);
            peers.for_each(|peer| sources[peer].copy_to(&mut own_slot[peer * piece..][..piece]));
            end.round()?;
            let (peers, peer_slots) = (end.peers(), end.slots().0);
            peers.for_each(|peer| sinks[peer].fill(&peer_slots.from(peer)[rank * piece..][..piece]));
        }
        Ok(())
    }

    fn all_reduce(&self, end: &mut Endpoint, reduction: Reduction, data: &mut [u8]) -> Result<()> {
        let has_peers = end.size() > 1;
        if data.len() * (end.size() - 1) > DIRECT_BYTES {
            return reduce_scatter_and_gather(end, reduction, data);
        }
        end.count_sent_to_all(data.len());
        reduce_directly(end, reduction, data, has_peers, has_peers)
    }

    fn reduce(&self, end: &mut Endpoint, reduction: Reduction, root: usize, data: &mut [u8]) -> Result<()> {
        let is_root = end.rank() == root;
        end.bytes_sent += if is_root { 0 } else { data.len() as u64 };
        reduce_directly(end, reduction, data, !is_root, is_root)
    }

    fn reduce_scatter(
        &self,
        end: &mut Endpoint,
        reduction: Reduction,
        inputs: &[&[u8]],
        output: &mut [u8],
    ) -> Result<()> {
        let (rank, piece) = (end.rank(), piece_bytes(end.size()));
        let lengths: Vec<usize> = inputs.iter().map(|input| input.len()).collect();
        end.bytes_sent += end.peers().map(|peer| lengths[peer] as u64).sum::<u64>();

        for chunk in chunks(lengths.iter().copied().max().unwrap_or(0), piece) {
            let part_of = |rank: usize| chunk.start.min(lengths[rank])..chunk.end.min(lengths[rank]);
            let (peers, own_slot) = (end.peers(), end.slots().1);
            for peer in peers {
                own_slot[peer * piece..][..part_of(peer).len()].copy_from_slice(&inputs[peer][part_of(peer)]);
            }
            end.round()?;
            let (peers, peer_slots, own) = (end.peers(), end.slots().0, part_of(rank));
            let mut operands: Vec<_> =
                peers.map(|peer| Operand::In(&peer_slots.from(peer)[rank * piece..][..own.len()])).collect();
            operands.insert(rank, Operand::In(&inputs[rank][own.clone()]));
            operands.push(Operand::Out(&mut output[own]));
            reduction.apply(&mut operands);
        }
        Ok(())
    }

    fn lend(&self, segment: &mut Segment) -> Option<Loan> {
        Some(Loan::of(segment))
    }

    /// Each rank reads its share from all ranks' segments, and writes the result to all.
    fn all_reduce_shared(
        &mut self,
        end: &mut Endpoint,
        plan: SharedPlan,
        segment: &mut Segment,
        loans: Vec<Option<Loan>>,
    ) -> Result<()> {
        let SharedPlan { reduction, ranges } = plan;
        let Some(loans) = loans.into_iter().collect::<Option<Vec<_>>>() else {
            return Err(end.fail(Error::Internal("a rank did not lend its segment".into())));
        };
        let (rank, size) = (end.rank(), end.size());
        let shares: Vec<_> = ranges.iter().map(|range| share(range, rank, size)).collect();
        // The others read their shares from this rank, and it writes its own to each of them.
        let total = |ranges: &[Range<usize>]| ranges.iter().map(|range| range.len() as u64).sum::<u64>();
        end.bytes_sent += total(&ranges) - total(&shares) + total(&shares) * (size as u64 - 1);

        let threads = cores::share_among(size);
        let outcome =
            self.peer_segments.work_on(segment, &loans, &shares, |parts| reduction.apply_on(threads, parts.collect()));
        outcome.map_err(|error| end.fail(error))?;
        end.round()
    }
}

/// Each rank that `sends` posts all its data, and each that `keeps` reduces all of it: one round a chunk.
fn reduce_directly(end: &mut Endpoint, reduction: Reduction, data: &mut [u8], sends: bool, keeps: bool) -> Result<()> {
    for chunk in chunks(data.len(), SLOT_BYTES) {
        let own = &mut data[chunk];
        if sends {
            end.slots().1[..own.len()].copy_from_slice(own);
        }
        end.round()?;
        if keeps {
            let (rank, peers, peer_slots) = (end.rank(), end.peers(), end.slots().0);
            let mut operands: Vec<_> = peers.map(|peer| Operand::In(&peer_slots.from(peer)[..own.len()])).collect();
            operands.insert(rank, Operand::InOut(own));
            reduction.apply(&mut operands);
        }
    }
    Ok(())
}

/// Each rank reduces its share of a chunk, and leaves the result in the pieces that it read the inputs from, where
/// their owners find it a round later. Writing to lines that this core has just read is a third faster than to others.
fn reduce_scatter_and_gather(end: &mut Endpoint, reduction: Reduction, data: &mut [u8]) -> Result<()> {
    let (rank, size, piece) = (end.rank(), end.size(), piece_bytes(end.size()));
    let mut previous: Range<usize> = 0..0;
    for chunk in chunks(data.len(), piece * size).chain(std::iter::once(0..0)) {
        let own = share(&chunk, rank, size);
        let (peers, own_slot) = (end.peers(), end.slots().1);
        for peer in peers {
            let theirs = &data[share(&chunk, peer, size)];
            own_slot[peer * piece..][..theirs.len()].copy_from_slice(theirs);
        }
        end.bytes_sent += (chunk.len() + own.len() * (size - 2)) as u64;
        end.round()?;

        let (peers, own_slot) = (end.peers(), end.slots().1);
        for peer in peers {
            let reduced = &mut data[share(&previous, peer, size)];
            reduced.copy_from_slice(&own_slot[peer * piece..][..reduced.len()]);
        }
        let mut operands: Vec<_> = end.own_pieces(piece).map(|piece| Operand::InOut(&mut piece[..own.len()])).collect();
        operands.insert(rank, Operand::InOut(&mut data[own]));
        reduction.apply(&mut operands);
        previous = chunk;
    }
    Ok(())
}
