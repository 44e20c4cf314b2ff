//! A policy's own reduction on the CPU.

use std::ops::Range;

use bucketline_collectives::{Call, Channel, Error, Result, Sink, Source};
use bucketline_core::plan::Bucket;
use bucketline_kernels::compress::{self, Chain, Dither, Factor, Floats, Fold, Packing, Shape};
use bucketline_kernels::{Buffer, Op, Reduction};

use crate::backend::for_policy::{Arrivals, ExactSum, PolicyBackend};
use crate::memory::{Bytes, Memory};

pub struct OnCpu<'a> {
    bucket: &'a Bucket,
    values: &'a mut [u8],
    exceeded: Vec<usize>,
}

fn resolve<'a>(bucket: &'a [u8], bytes: &'a Bytes) -> Result<&'a [u8]> {
    let all = match &bytes.memory {
        None => bucket,
        Some(Memory::Host(buffer)) => buffer,
        Some(Memory::Device(..)) => &[][..],
    };
    all.get(bytes.range.clone()).ok_or_else(|| Error::Internal("a program read what the CPU does not hold".into()))
}

/// For each rank, its places in `memory`.
fn places<'a>(arrivals: &Arrivals, mut memory: &'a mut [u8], ranks: usize) -> Vec<Vec<&'a mut [u8]>> {
    let (mut places, mut offset) = (Vec::from_iter((0..ranks).map(|_| Vec::new())), 0);
    for (rank, place) in &arrivals.pieces {
        let through = memory.split_off_mut(..place.end - offset).unwrap_or_default();
        places[*rank].push(&mut through[place.start - offset..]);
        offset = place.end;
    }
    places
}

impl<'a> OnCpu<'a> {
    pub fn new(bucket: &'a Bucket, values: &'a mut [u8]) -> Self {
        Self { bucket, values, exceeded: Vec::new() }
    }

    fn chain<'b>(&'b self, chain: &'b Chain<Bytes>) -> Result<Chain<&'b [u8]>> {
        chain.try_map(|bytes| resolve(self.values, bytes))
    }

    fn floats<'b>(&'b self, bytes: &'b Bytes) -> Result<&'b [f32]> {
        resolve(self.values, bytes).map(bytemuck::cast_slice)
    }

    fn all<'b>(&'b self, pieces: &'b [Bytes]) -> Result<Vec<&'b [u8]>> {
        pieces.iter().map(|bytes| resolve(self.values, bytes)).collect()
    }

    /// Copies this rank's `own` pieces, and has `exchange` fill the other ranks' sinks.
    fn receive(
        channel: &mut Channel,
        arrivals: &Arrivals,
        own: &[&[u8]],
        exchange: impl FnOnce(&mut Channel, Vec<Sink<'_>>) -> Result<()>,
    ) -> Result<Memory> {
        let mut all = Buffer::scratch(arrivals.len);
        let mut places = places(arrivals, &mut all, channel.size());
        places[channel.rank()].iter_mut().zip(own).for_each(|(place, piece)| place.copy_from_slice(piece));
        exchange(channel, places.into_iter().map(Sink::new).collect())?;
        Ok(all.into())
    }
}

impl PolicyBackend for OnCpu<'_> {
    fn pack(&mut self, chain: &Chain<Bytes>, packing: Packing, dither: Dither) -> Result<Memory> {
        let mut packed = Buffer::scratch(packing.bytes(chain.len));
        self.chain(chain)?.pack(packing, dither, &mut packed);
        Ok(packed.into())
    }

    fn fold(&mut self, chain: &Chain<Bytes>, fold: Fold, block: usize) -> Result<Memory> {
        let chain = self.chain(chain)?;
        Ok(Floats::filled(chain.len.div_ceil(block), |out| chain.fold(fold, block, out)).into())
    }

    fn multiply(&mut self, a: Factor<Bytes>, b: Factor<Bytes>) -> Result<Memory> {
        let (a, b) = (a.with(self.floats(&a.values)?), b.with(self.floats(&b.values)?));
        Ok(Floats::filled(a.shape.rows * b.shape.columns, |out| compress::matmul(a, b, out)).into())
    }

    fn orthogonalize(&mut self, matrices: &[(Bytes, Shape)]) -> Result<Vec<Memory>> {
        let one = |(bytes, shape): &(Bytes, Shape)| {
            let values = self.floats(bytes)?;
            Ok(Floats::filled(shape.len(), |out| compress::orthogonalize(values, *shape, out)).into())
        };
        matrices.iter().map(one).collect()
    }

    fn sum(&mut self, channel: &mut Channel, call: Call<'_>, sum: &ExactSum) -> Result<Memory> {
        // Not `zeroed`, whose fresh pages would pile up among the kept ones.
        let mut all = Buffer::scratch(sum.len);
        all.fill(0);
        for (bytes, start) in &sum.pieces {
            all[*start..][..bytes.range.len()].copy_from_slice(resolve(self.values, bytes)?);
        }
        let op = if sum.divisor > 1 { Op::mean_of(sum.divisor) } else { Op::Sum };
        channel.all_reduce(call, Reduction::new(op, sum.dtype)?, &mut all)?;
        Ok(all.into())
    }

    fn all_to_all(
        &mut self,
        channel: &mut Channel,
        call: Call<'_>,
        sent: &[Vec<Bytes>],
        arrivals: &Arrivals,
    ) -> Result<Memory> {
        let sent: Vec<_> = sent.iter().map(|pieces| self.all(pieces)).collect::<Result<_>>()?;
        let sources = sent.iter().map(|pieces| Source::new(pieces.iter().copied())).collect();
        Self::receive(channel, arrivals, &sent[channel.rank()], |channel, sinks| {
            channel.all_to_all_of_any_lengths(call, sources, sinks)
        })
    }

    fn all_gather(
        &mut self,
        channel: &mut Channel,
        call: Call<'_>,
        own: &[Bytes],
        arrivals: &Arrivals,
    ) -> Result<Memory> {
        let own = self.all(own)?;
        let source = Source::new(own.iter().copied());
        Self::receive(channel, arrivals, &own, |channel, sinks| channel.all_gather_streams(call, source, sinks))
    }

    fn take_over(&mut self, memory: &Memory) -> Result<Memory> {
        memory.on_host().map(Memory::Host)
    }

    fn read(&mut self, pieces: &[Bytes]) -> Result<Buffer> {
        Ok(self.all(pieces)?.concat()[..].into())
    }

    fn exceed(&mut self, chains: &[Chain<Bytes>], limit: f32) -> Result<Vec<bool>> {
        chains.iter().map(|chain| Ok(!self.chain(chain)?.check(limit, None))).collect()
    }

    fn put_back(&mut self, pieces: &[(Bytes, Range<usize>)]) -> Result<()> {
        for (bytes, place) in pieces {
            self.values[place.clone()].copy_from_slice(resolve(&[], bytes)?);
        }
        Ok(())
    }

    fn put_result(&mut self, position: usize, chain: &Chain<Bytes>, limit: f32) -> Result<()> {
        let target = (self.bucket.dtype.real(), &mut self.values[self.bucket.members[position].range.clone()]);
        let is_within = chain.try_map(|bytes| resolve(&[], bytes))?.check(limit, Some(target));
        self.exceeded.extend((!is_within).then_some(position));
        Ok(())
    }

    fn edit_on_host(&mut self, edit: &mut dyn FnMut(&mut [u8]) -> Result<()>) -> Result<()> {
        edit(self.values)
    }

    fn finish(&mut self, _: Call<'_>) -> Result<Vec<usize>> {
        Ok(std::mem::take(&mut self.exceeded))
    }
}
