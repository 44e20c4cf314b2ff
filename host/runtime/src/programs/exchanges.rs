//! What the runs of a bucket do together: an exact sum, a sum of packed values by owner, a gather, and orthogonalising,
//! which fills a device only if it has many matrices.

use std::ops::Range;

use bucketline_collectives::{Call, Channel, Result};
use bucketline_core::program::{Kind, Operation};
use bucketline_kernels::DType;
use bucketline_kernels::compress::{Binary, Chain, Dither, Operand, Packing};

use super::run::{Run, Value};
use crate::backend::{Arrivals, ExactSum, PolicyBackend};
use crate::memory::Bytes;

/// The ranks of one bucket's collective.
pub struct Peers<'a> {
    pub channel: &'a mut Channel,
    pub call: Call<'a>,
    pub backend: &'a mut dyn PolicyBackend,
}

/// A run, and the operation that it has come to.
type Waiting<'a, 'b> = (&'a mut Run<'b>, &'b Operation);

/// A packed value that is summed by owner.
struct Owned {
    packing: Packing,
    len: usize,
    /// Small values would all go to one rank, so each starts at another.
    first_owner: usize,
    ranks: usize,
}

/// Takes `runs` to their ends, together with the same on every other rank.
pub fn finish(runs: &mut [Run<'_>], peers: &mut Peers<'_>) -> Result<()> {
    loop {
        runs.iter_mut().try_for_each(|run| run.advance(peers.backend))?;
        let mut stages: [Vec<Waiting<'_, '_>>; 4] = Default::default();
        for (operation, run) in runs.iter_mut().filter_map(|run| Some((run.waiting_at()?, run))) {
            let stage = match (operation.kind, operation.packing) {
                (Kind::Orthogonalize, _) => 0,
                (Kind::Gather, _) => 1,
                (_, Some(_)) => 2,
                (_, None) => 3,
            };
            stages[stage].push((run, operation));
        }
        match stages {
            // Only senders orthogonalise a local value, so no exchange may go ahead of it.
            [matrices, ..] if !matrices.is_empty() => peers.orthogonalize(matrices)?,
            [_, gathered, by_owner, exact] if gathered.len() + by_owner.len() + exact.len() > 0 => {
                peers.sum_exactly(exact)?;
                peers.sum_by_owner(by_owner)?;
                peers.gather(gathered)?;
            }
            _ => return Ok(()),
        }
    }
}

/// The values of `share` among `shares`, which are whole blocks.
pub fn share_of(len: usize, block: usize, share: usize, shares: usize) -> Range<usize> {
    let start = |share: usize| (len.div_ceil(block) * share / shares * block).min(len);
    start(share)..start(share + 1)
}

fn divisor((run, operation): &Waiting<'_, '_>) -> f32 {
    if operation.kind == (Kind::AllSum { is_mean: true }) { run.start.senders.len().max(1) as f32 } else { 1.0 }
}

impl Owned {
    /// The values that `rank` sums. Who owns a block changes no bit of it.
    fn values_of(&self, rank: usize) -> Range<usize> {
        share_of(self.len, self.packing.block(), (rank + self.first_owner) % self.ranks, self.ranks)
    }

    fn bytes_of(&self, rank: usize) -> Range<usize> {
        let values = self.values_of(rank);
        self.packing.bytes(values.start)..self.packing.bytes(values.end)
    }

    /// In the order of their values.
    fn owners(&self) -> impl Iterator<Item = usize> {
        (0..self.ranks).map(|share| (share + self.ranks - self.first_owner % self.ranks) % self.ranks)
    }
}

impl Peers<'_> {
    fn orthogonalize(&mut self, mut runs: Vec<Waiting<'_, '_>>) -> Result<()> {
        let matrices = runs.iter_mut().map(|(run, operation)| Ok((run.input(self.backend)?, operation.shape)));
        let matrices: Vec<_> = matrices.collect::<Result<_>>()?;
        let results = self.backend.orthogonalize(&matrices)?;
        runs.into_iter().zip(results).for_each(|((run, _), result)| run.complete(Value::matrix(result)));
        Ok(())
    }

    fn sum_exactly(&mut self, mut runs: Vec<Waiting<'_, '_>>) -> Result<()> {
        if runs.is_empty() {
            return Ok(());
        }
        let (mut layout, mut places, mut pieces) = (Arrivals::default(), Vec::new(), Vec::new());
        for (run, operation) in &mut runs {
            let (place, _) = layout.expect_each(&[0], Packing::F32.bytes(operation.shape.len()));
            if run.is_sender() {
                pieces.push((run.input(self.backend)?, place.start));
            }
            places.push(place);
        }
        let sum = ExactSum { pieces, len: layout.len, dtype: DType::F32, divisor: 1 };
        let all = Bytes::from(self.backend.sum(self.channel, self.call, &sum)?);
        for (waiting, place) in runs.into_iter().zip(places) {
            let total = Chain::stored(all.part(place), DType::F32, waiting.1.shape.len());
            let total = total.scaled(Binary::Divide, divisor(&waiting));
            waiting.0.complete(Value::Matrix(total));
        }
        Ok(())
    }

    fn gather(&mut self, mut runs: Vec<Waiting<'_, '_>>) -> Result<()> {
        if runs.is_empty() {
            return Ok(());
        }
        let (mut arrivals, mut places, mut own) = (Arrivals::default(), Vec::new(), Vec::new());
        for (run, operation) in &mut runs {
            let bytes = operation.packing.unwrap_or(Packing::F32).bytes(operation.shape.len());
            places.push(arrivals.expect_each(&run.start.senders, bytes));
            own.extend(run.is_sender().then(|| run.input(self.backend)).transpose()?);
        }
        let all = Bytes::from(self.backend.all_gather(self.channel, self.call, &own, &arrivals)?);
        for ((run, _), (place, stride)) in runs.into_iter().zip(places) {
            run.complete(Value::Gathered(all.part(place), stride));
        }
        Ok(())
    }

    /// Every rank, the owner too, unpacks the same final bytes.
    fn sum_by_owner(&mut self, mut runs: Vec<Waiting<'_, '_>>) -> Result<()> {
        if runs.is_empty() {
            return Ok(());
        }
        let ranks = self.channel.size();
        let describe = |(first_owner, (_, operation)): (usize, &Waiting<'_, '_>)| Owned {
            packing: operation.packing.unwrap_or(Packing::F32),
            len: operation.shape.len(),
            first_owner,
            ranks,
        };
        let values: Vec<Owned> = runs.iter().enumerate().map(describe).collect();
        let totals = self.sum_own_shares(&mut runs, &values)?;

        let (mut arrivals, mut places) = (Arrivals::default(), Vec::new());
        for value in &values {
            let start = arrivals.start_value();
            value.owners().for_each(|owner| arrivals.expect(owner, value.bytes_of(owner).len()));
            places.push(start..arrivals.len);
        }
        let all = Bytes::from(self.backend.all_gather(self.channel, self.call, &totals, &arrivals)?);
        runs.into_iter().zip(places).for_each(|((run, _), place)| run.complete(Value::Packed(all.part(place))));
        Ok(())
    }

    /// For each of `values`, the packed total of the share that this rank owns.
    fn sum_own_shares(&mut self, runs: &mut [Waiting<'_, '_>], values: &[Owned]) -> Result<Vec<Bytes>> {
        let (rank, mut sent) = (self.channel.rank(), vec![Vec::new(); self.channel.size()]);
        let (mut arrivals, mut places) = (Arrivals::default(), Vec::new());
        for ((run, _), value) in runs.iter_mut().zip(values) {
            places.push(arrivals.expect_each(&run.start.senders, value.bytes_of(rank).len()));
            if run.is_sender() {
                let packed = run.input(self.backend)?;
                sent.iter_mut().enumerate().for_each(|(owner, sent)| sent.push(packed.part(value.bytes_of(owner))));
            }
        }
        let all = Bytes::from(self.backend.all_to_all(self.channel, self.call, &sent, &arrivals)?);
        let total = |((waiting, value), (place, stride)): ((&Waiting<'_, '_>, &Owned), _)| {
            let (packing, owned, parts) = (value.packing, value.values_of(rank), waiting.0.start.senders.len());
            let sum = match parts {
                0 => Operand::Constant(0.0),
                _ => Operand::Packed { bytes: all.part(place), packing, parts, stride, fold: Binary::Add },
            };
            let total = Chain::new(owned.len(), sum).scaled(Binary::Divide, divisor(waiting));
            self.backend.pack(&total, packing, Dither { seed: waiting.0.seed(), first: owned.start }).map(Bytes::from)
        };
        runs.iter().zip(values).zip(places).map(total).collect()
    }
}
