//! The exchanges of programs: an exact sum, a sum of packed values by owner, and a gather.

use std::ops::Range;
use std::sync::Arc;

use bucketline_collectives::{Call, Channel, Result};
use bucketline_core::program::{Kind, Operation};
use bucketline_kernels::compress::{Binary, Floats, Packing};
use bucketline_kernels::{Buffer, DType, Op, Reduction};

use super::run::{Run, TILE, Value, fold_parts};

/// The ranks of one bucket's collective.
pub struct Peers<'a> {
    pub channel: &'a mut Channel,
    pub call: Call<'a>,
    /// For each rank, whether it has a weight in this step. What the others send is left out.
    pub counts: &'a [bool],
}

/// A packed value that is summed by owner.
struct Shared {
    packing: Packing,
    len: usize,
    divisor: f32,
    /// Small values would all go to one rank, so each starts at another.
    first_owner: usize,
}

/// Takes `runs` to their ends, together with the same on every other rank.
pub fn finish(runs: &mut [Run<'_>], peers: &mut Peers<'_>) -> Result<()> {
    loop {
        runs.iter_mut().for_each(Run::advance);
        let (mut exact, mut by_owner, mut gathered) = (Vec::new(), Vec::new(), Vec::new());
        for run in runs.iter_mut() {
            match run.exchange() {
                None => {}
                Some(Operation { kind: Kind::Gather, .. }) => gathered.push(run),
                Some(Operation { packing: Some(_), .. }) => by_owner.push(run),
                Some(_) => exact.push(run),
            }
        }
        if exact.is_empty() && by_owner.is_empty() && gathered.is_empty() {
            return Ok(());
        }
        for (runs, exchange) in [
            (exact, Peers::sum_exactly as fn(&mut _, _) -> _),
            (by_owner, Peers::sum_by_owner),
            (gathered, Peers::gather),
        ] {
            if !runs.is_empty() {
                exchange(peers, runs)?;
            }
        }
    }
}

/// `parts` end to end.
pub fn joined<'a>(parts: impl Iterator<Item = &'a [u8]> + Clone) -> Buffer {
    let mut all = Buffer::scratch(parts.clone().map(<[u8]>::len).sum());
    let mut rest = &mut all[..];
    parts.for_each(|part| take_mut(&mut rest, part.len()).copy_from_slice(part));
    all
}

fn take<'a>(bytes: &mut &'a [u8], len: usize) -> &'a [u8] {
    bytes.split_off(..len).unwrap_or_default()
}

fn take_mut<'a>(bytes: &mut &'a mut [u8], len: usize) -> &'a mut [u8] {
    bytes.split_off_mut(..len).unwrap_or_default()
}

fn views(buffers: &[Buffer]) -> Vec<&[u8]> {
    buffers.iter().map(|buffer| &buffer[..]).collect()
}

fn views_mut(buffers: &mut [Buffer]) -> Vec<&mut [u8]> {
    buffers.iter_mut().map(|buffer| &mut buffer[..]).collect()
}

impl Shared {
    /// The values that `rank` sums. Who owns a block changes no bit of it.
    fn owned_by(&self, rank: usize, ranks: usize) -> Range<usize> {
        let (block, share) = (self.packing.block(), (rank + self.first_owner) % ranks);
        let start = |share: usize| (self.len.div_ceil(block) * share / ranks * block).min(self.len);
        start(share)..start(share + 1)
    }

    fn bytes_of(&self, rank: usize, ranks: usize) -> Range<usize> {
        let values = self.owned_by(rank, ranks);
        self.packing.bytes(values.start)..self.packing.bytes(values.end)
    }
}

impl Peers<'_> {
    fn own_counts(&self) -> bool {
        self.counts[self.channel.rank()]
    }

    fn divisor(&self, run: &Run<'_>) -> f32 {
        let is_mean = run.exchange().is_some_and(|operation| operation.kind == Kind::AllSum { is_mean: true });
        if is_mean { self.counts.iter().filter(|&&counts| counts).count().max(1) as f32 } else { 1.0 }
    }

    fn sum_exactly(&mut self, runs: Vec<&mut Run<'_>>) -> Result<()> {
        let mut all = joined(runs.iter().map(|run| run.sent()));
        if !self.own_counts() {
            all.fill(0);
        }
        self.channel.all_reduce(self.call, Reduction::new(Op::Sum, DType::F32)?, &mut all)?;
        let mut rest = &all[..];
        for run in runs {
            let mut total = Floats::copy_of(bytemuck::cast_slice(take(&mut rest, run.sent().len())));
            Binary::Divide.apply_in_place(&mut total, &[self.divisor(run)]);
            run.complete(Value::Matrix(Arc::new(total)));
        }
        Ok(())
    }

    fn gather(&mut self, runs: Vec<&mut Run<'_>>) -> Result<()> {
        let own = joined(runs.iter().map(|run| run.sent()));
        let mut all: Vec<_> =
            self.counts.iter().map(|&counts| Buffer::scratch(if counts { own.len() } else { 0 })).collect();
        self.channel.all_gather(self.call, if self.own_counts() { &own } else { &[] }, &mut views_mut(&mut all))?;
        let mut rests = views(&all);
        for run in runs {
            let part = |(rest, &counts): (_, &bool)| counts.then(|| joined([take(rest, run.sent().len())].into_iter()));
            let parts = rests.iter_mut().zip(self.counts).map(part).collect();
            run.complete(Value::Gathered(Arc::new(parts)));
        }
        Ok(())
    }

    /// Every rank, the owner too, unpacks the same final bytes.
    fn sum_by_owner(&mut self, runs: Vec<&mut Run<'_>>) -> Result<()> {
        let (rank, ranks) = (self.channel.rank(), self.channel.size());
        let describe = |(first_owner, run): (usize, &&mut Run<'_>)| {
            let Operation { packing, shape, .. } = run.exchange()?;
            Some(Shared { packing: (*packing)?, len: shape.len(), divisor: self.divisor(run), first_owner })
        };
        let values: Vec<Shared> = runs.iter().enumerate().filter_map(describe).collect();
        let share_bytes = |owner: usize| values.iter().map(|value| value.bytes_of(owner, ranks).len()).sum::<usize>();

        let for_owner = |owner: usize| {
            let sent = runs.iter().zip(&values).filter(|_| self.counts[rank]);
            joined(sent.map(|(run, value)| &run.sent()[value.bytes_of(owner, ranks)]))
        };
        let sent: Vec<_> = (0..ranks).map(for_owner).collect();
        let mut received: Vec<_> =
            self.counts.iter().map(|&counts| Buffer::scratch(if counts { share_bytes(rank) } else { 0 })).collect();
        self.channel.all_to_all(self.call, &views(&sent), &mut views_mut(&mut received))?;
        drop(sent);

        let mut summed = Buffer::scratch(share_bytes(rank));
        let (mut out, mut totals) = (&mut summed[..], Vec::new());
        let mut parts: Vec<&[u8]> =
            received.iter().zip(self.counts).filter(|(_, counts)| **counts).map(|(part, _)| &part[..]).collect();
        for (run, value) in runs.iter().zip(&values) {
            let (owned, packing) = (value.owned_by(rank, ranks), value.packing);
            let tile = TILE.next_multiple_of(packing.block());
            for first in owned.clone().step_by(tile) {
                totals.resize(tile.min(owned.end - first), 0.0);
                let bytes = packing.bytes(totals.len());
                fold_parts(packing, parts.iter_mut().map(|part| take(part, bytes)), Binary::Add, &mut totals);
                Binary::Divide.apply_in_place(&mut totals, &[value.divisor]);
                packing.pack(&totals, run.seed(), first, take_mut(&mut out, bytes));
            }
        }
        drop(received);

        let mut shares: Vec<_> = (0..ranks).map(|owner| Buffer::scratch(share_bytes(owner))).collect();
        self.channel.all_gather(self.call, &summed, &mut views_mut(&mut shares))?;
        let mut rests = views(&shares);
        for (run, value) in runs.into_iter().zip(&values) {
            let mut whole = Buffer::scratch(value.packing.bytes(value.len));
            for (owner, rest) in rests.iter_mut().enumerate() {
                let bytes = value.bytes_of(owner, ranks);
                whole[bytes.clone()].copy_from_slice(take(rest, bytes.len()));
            }
            run.complete(Value::Packed(Arc::new(whole)));
        }
        Ok(())
    }
}
