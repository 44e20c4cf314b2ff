//! Reductions between hosts: a host's ranks in order, then the hosts in order, then divide and round once.
//!
//! A tensor is cut into pieces, and each has one host as its *owner*. Every leader sends its subtotal of a piece to the
//! owner, which forms the total and sends that to the hosts that want it. Who owns a piece changes no bit.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use bucketline_kernels::{Buffer, Operand, Reduction};

use super::opening::OPENING_BYTES;
use super::waiting::Window;
use crate::Result;
use crate::chunks::GRAIN;
use crate::endpoint::Endpoint;
use crate::net::{Kind, SendTracker};
use crate::shm::{SLOT_BYTES, SharedHeader};

/// A tensor is not cut finer than this to share it out, as each piece has a fixed cost.
const LEAST_PIECE_BYTES: usize = 16 << 10;
/// The ticks from sending a piece to needing it, unless two for each host are more.
const LAG: usize = 8;

/// What is reduced, and where the result goes.
pub enum Tensors<'a, 'b> {
    /// These ranges are replaced on the given rank, or on all.
    InPlace(&'a mut [u8], &'a [Range<usize>], Option<usize>),
    /// Each rank's output is the reduction of all ranks' input for it.
    Scattered(&'a [&'b [u8]], &'a mut [u8]),
}

struct Piece {
    range: Range<usize>,
    /// The rank that wants the result, unless all do.
    target: Option<usize>,
    owner: usize,
}

impl Tensors<'_, '_> {
    fn cut(&self, header: &SharedHeader, longest: usize) -> Vec<Piece> {
        let (topology, hosts) = (&header.topology, header.topology.hosts());
        let mut parts: Vec<(Range<usize>, Option<usize>)> = Vec::new();
        let cuts = |range: Range<usize>, step| range.clone().step_by(step).map(move |at| at..range.end.min(at + step));
        match self {
            Self::InPlace(_, ranges, target) => {
                let total: usize = ranges.iter().map(Range::len).sum();
                let count = total.div_ceil(longest).max(1).next_multiple_of(hosts);
                let step = total.div_ceil(count).max(LEAST_PIECE_BYTES).next_multiple_of(GRAIN).min(longest);
                parts.extend(ranges.iter().flat_map(|range| cuts(range.clone(), step)).map(|range| (range, *target)));
            }
            Self::Scattered(inputs, _) => {
                for (rank, input) in inputs.iter().enumerate() {
                    parts.extend(cuts(0..input.len(), longest).map(|range| (range, Some(rank))));
                }
                // The hosts take turns, so that all links are busy.
                let position = |rank| topology.ranks_of(topology.host_of(rank)).partition_point(|&other| other < rank);
                parts.sort_by_key(|(range, target)| (range.start, target.map(position)));
            }
        }
        let piece = |(position, (range, target)): (usize, (_, Option<usize>))| Piece {
            range,
            target,
            owner: target.map_or(position % hosts, |rank| topology.host_of(rank)),
        };
        parts.into_iter().enumerate().map(piece).collect()
    }

    fn input(&self, piece: &Piece) -> &[u8] {
        match self {
            Self::InPlace(data, ..) => &data[piece.range.clone()],
            Self::Scattered(inputs, _) => &inputs[piece.target.unwrap_or(0)][piece.range.clone()],
        }
    }

    /// This rank's input for `piece`, and the place of its result.
    fn operands(&mut self, piece: &Piece) -> Vec<Operand<'_>> {
        let range = piece.range.clone();
        match self {
            Self::InPlace(data, ..) => vec![Operand::InOut(&mut data[range])],
            Self::Scattered(inputs, output) => {
                vec![Operand::In(&inputs[piece.target.unwrap_or(0)][range.clone()]), Operand::Out(&mut output[range])]
            }
        }
    }

    fn keep(&mut self, rank: usize, piece: &Piece, result: &[u8]) {
        if piece.target.is_none_or(|target| target == rank) {
            let (Self::InPlace(output, ..) | Self::Scattered(_, output)) = self;
            output[piece.range.clone()].copy_from_slice(&result[..piece.range.len()]);
        }
    }
}

/// A leader's work on the pieces, in three steps that each go through them in order.
struct Pipeline {
    header: Arc<SharedHeader>,
    reduction: Reduction,
    /// Whether this rank is alone on its host and gets values in their own type. It then sums a piece where it lies.
    sums_in_place: bool,
    /// Otherwise, those of the pieces that this host owns.
    subtotals: VecDeque<Buffer>,
    totals: VecDeque<Buffer>,
}

impl Pipeline {
    fn new(header: &Arc<SharedHeader>, reduction: Reduction) -> Self {
        let is_uniform = reduction.widening() == 1 || header.topology.hosts() == header.size;
        let (sums_in_place, subtotals, totals) =
            (header.local_ranks().len() == 1 && is_uniform, VecDeque::new(), VecDeque::new());
        Self { header: Arc::clone(header), reduction, sums_in_place, subtotals, totals }
    }

    /// A host with one rank has nothing to sum, so its values travel as they are and the owner widens them.
    fn travels_narrow(&self, host: usize) -> bool {
        self.header.topology.ranks_of(host).len() == 1
    }

    fn contribute(&mut self, end: &mut Endpoint, piece: &Piece, own: &[u8], tracker: &SendTracker) {
        let (peer_slots, others) = (end.slots().0, &self.header.local_ranks()[1..]);
        let inputs = [own].into_iter().chain(others.iter().map(|&rank| &peer_slots.from(rank)[..own.len()]));
        let subtotal = || self.reduction.subtotal(&inputs.collect::<Vec<_>>());
        if piece.owner == self.header.host {
            let subtotal = (!self.sums_in_place).then(subtotal);
            return self.subtotals.extend(subtotal);
        }
        let subtotal = (!others.is_empty()).then(subtotal);
        end.bytes_sent += end.send([piece.owner].into_iter(), Kind::Piece, subtotal.as_deref().unwrap_or(own), tracker);
    }

    fn total(
        &mut self,
        end: &mut Endpoint,
        piece: &Piece,
        tensors: &mut Tensors<'_, '_>,
        tracker: &SendTracker,
    ) -> Result<()> {
        let total = if self.sums_in_place {
            self.sum_in_place(end, piece, tensors)?;
            tensors.input(piece)
        } else {
            let total = self.sum_subtotals(end, piece.range.len())?;
            &*self.totals.push_back_mut(total)
        };
        if piece.target.is_none() {
            end.bytes_sent += end.send(self.header.topology.hosts_but(self.header.host), Kind::Piece, total, tracker);
        }
        Ok(())
    }

    fn sum_in_place(&self, end: &mut Endpoint, piece: &Piece, tensors: &mut Tensors<'_, '_>) -> Result<()> {
        let (host, len) = (self.header.host, piece.range.len());
        let received = self.header.topology.hosts_but(host).map(|other| end.receive_piece(other, len));
        let received: Vec<_> = received.collect::<Result<_>>()?;
        let mut operands: Vec<_> = received.iter().map(|bytes| Operand::In(bytes)).collect();
        operands.splice(host..host, tensors.operands(piece));
        self.reduction.apply(&mut operands);
        Ok(())
    }

    fn sum_subtotals(&mut self, end: &mut Endpoint, len: usize) -> Result<Buffer> {
        let (widening, mut subtotals) = (self.reduction.widening(), Vec::new());
        for other in 0..self.header.topology.hosts() {
            subtotals.push(if other == self.header.host {
                self.subtotals.pop_front().unwrap_or_default()
            } else if widening > 1 && self.travels_narrow(other) {
                self.reduction.subtotal(&[&end.receive_piece(other, len)?])
            } else {
                end.receive_piece(other, len * widening)?
            });
        }
        let mut total = Buffer::scratch(len);
        self.reduction.total(&slices(&subtotals), &mut total);
        Ok(total)
    }

    /// The result of `piece`, unless it is in its place already.
    fn collect(&mut self, end: &mut Endpoint, piece: &Piece) -> Result<Option<Buffer>> {
        if piece.owner == self.header.host {
            return Ok(self.totals.pop_front());
        }
        end.receive_piece(piece.owner, piece.range.len()).map(Some)
    }
}

fn slices(buffers: &[Buffer]) -> Vec<&[u8]> {
    buffers.iter().map(|buffer| &**buffer).collect()
}

impl Endpoint {
    /// A whole stage that replaces `data` on `root`, or on all ranks.
    pub(super) fn reduce_in_one_stage(
        &mut self,
        reduction: Reduction,
        root: Option<usize>,
        data: &mut [u8],
    ) -> Result<()> {
        if data.len() * self.size() > OPENING_BYTES {
            self.open_stage(&[])?;
            let whole = 0..data.len();
            return self.reduce_pieces(reduction, Tensors::InPlace(data, &[whole], root));
        }
        let inputs = self.open_stage(data)?;
        self.count_sent_to_all(data.len());
        if let Some(odd) = inputs.iter().position(|input| input.len() != data.len()) {
            return Err(self.fail(self.out_of_step(self.header().topology.host_of(odd))));
        }
        if root.is_none_or(|root| root == self.rank()) {
            let of_host = |host| self.header().topology.ranks_of(host).iter().map(|&rank| &inputs[rank][..]).collect();
            let subtotals: Vec<_> =
                (0..self.header().topology.hosts()).map(of_host).map(|of: Vec<_>| reduction.subtotal(&of)).collect();
            reduction.total(&slices(&subtotals), data);
        }
        Ok(())
    }

    /// The rest of a stage whose opening has settled the lengths.
    pub(super) fn reduce_pieces(&mut self, reduction: Reduction, mut tensors: Tensors<'_, '_>) -> Result<()> {
        let header = Arc::clone(self.header());
        let pieces = tensors.cut(&header, SLOT_BYTES / reduction.widening());
        let lag = LAG.max(2 * self.header().topology.hosts()).min(pieces.len());
        let piece_at = |tick: usize, delay: usize| pieces.get(tick.checked_sub(delay)?);
        let is_wanted = |piece: &&Piece| piece.target.is_none_or(|target| header.is_local(target));
        let mut pipeline = Pipeline::new(&header, reduction);
        let (mut window, followers) = (Window::new(lag), header.local_ranks().len() as u64 - 1);

        for tick in 0..=pieces.len() + 2 * lag {
            // One round takes a piece up to the leader, and brings down the result that it got in the tick before.
            let (up, down) = (piece_at(tick, 0), piece_at(tick, 2 * lag + 1).filter(is_wanted));
            if let Some(input) = up.filter(|_| !self.is_leader()).map(|piece| tensors.input(piece)) {
                self.slots().1[..input.len()].copy_from_slice(input);
                self.bytes_sent += input.len() as u64;
            }
            if up.or(down).is_some() {
                self.round()?;
            }
            let tracker = SendTracker::new();
            if !self.is_leader() {
                down.inspect(|piece| tensors.keep(header.rank, piece, self.slots().0.from(header.leader())));
                window.end_tick(self, tracker)?;
                continue;
            }

            if let Some(piece) = up {
                pipeline.contribute(self, piece, tensors.input(piece), &tracker);
            }
            if let Some(piece) = piece_at(tick, lag).filter(|piece| piece.owner == header.host) {
                pipeline.total(self, piece, &mut tensors, &tracker)?;
            }
            if let Some(piece) = piece_at(tick, 2 * lag).filter(is_wanted)
                && let Some(result) = pipeline.collect(self, piece)?
            {
                tensors.keep(header.rank, piece, &result);
                if followers > 0 {
                    self.slots().1[..result.len()].copy_from_slice(&result);
                    self.bytes_sent +=
                        result.len() as u64 * piece.target.map_or(followers, |rank| (rank != header.rank).into());
                }
            }
            window.end_tick(self, tracker)?;
        }
        window.close(self)
    }
}
