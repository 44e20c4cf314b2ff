//! A policy's own reduction on a CUDA device. Its exchanges go through NCCL, and not over the channel.

use std::ops::Range;
use std::sync::Arc;

use bucketline_collectives::{Call, Channel, Error, Result};
use bucketline_core::plan::Bucket;
use bucketline_cuda::{self as cuda, Gpu, PackedBucket, Span, Words};
use bucketline_kernels::Buffer;
use bucketline_kernels::compress::{Chain, Dither, Factor, Fold, Packing, Shape};

use crate::backend::for_policy::{Arrivals, ExactSum, PolicyBackend};
use crate::memory::{Bytes, Memory};

pub struct OnDevice<'a> {
    gpu: &'a Arc<Gpu>,
    bucket: &'a Bucket,
    packed: &'a mut PackedBucket,
    /// For each member, a word that is set if its result exceeds its limit.
    exceeded: Words,
}

fn places(arrivals: &Arrivals, ranks: usize) -> Vec<Vec<Range<usize>>> {
    let mut places = vec![Vec::new(); ranks];
    arrivals.pieces.iter().for_each(|(rank, place)| places[*rank].push(place.clone()));
    places
}

impl<'a> OnDevice<'a> {
    pub fn new(gpu: &'a Arc<Gpu>, bucket: &'a Bucket, packed: &'a mut PackedBucket) -> Result<Self> {
        packed.mark_start(gpu)?;
        Ok(Self { gpu, bucket, packed, exceeded: gpu.words(bucket.members.len())? })
    }

    fn span<'b>(&'b self, bytes: &'b Bytes) -> Result<Span<'b>> {
        match &bytes.memory {
            None => Ok(self.packed.span().part(bytes.range.clone())),
            Some(Memory::Device(memory, _)) => Ok(memory.span().part(bytes.range.clone())),
            Some(Memory::Host(_)) => Err(Error::Internal("a program read what its device does not hold".into())),
        }
    }

    fn spans<'b>(&'b self, pieces: &'b [Bytes]) -> Result<Vec<Span<'b>>> {
        pieces.iter().map(|bytes| self.span(bytes)).collect()
    }

    fn chain<'b>(&'b self, chain: &'b Chain<Bytes>) -> Result<Chain<Span<'b>>> {
        chain.try_map(|bytes| self.span(bytes))
    }

    fn keep(&self, memory: cuda::Memory) -> Memory {
        Memory::Device(Arc::new(memory), Arc::clone(self.gpu))
    }

    fn keep_exchanged(&mut self, (memory, bytes_sent): (cuda::Memory, u64)) -> Result<Memory> {
        self.packed.bytes_sent += bytes_sent;
        Ok(self.keep(memory))
    }
}

impl PolicyBackend for OnDevice<'_> {
    fn pack(&mut self, chain: &Chain<Bytes>, packing: Packing, dither: Dither) -> Result<Memory> {
        Ok(self.keep(self.gpu.pack_chain(&self.chain(chain)?, packing, dither)?))
    }

    fn fold(&mut self, chain: &Chain<Bytes>, fold: Fold, block: usize) -> Result<Memory> {
        Ok(self.keep(self.gpu.fold_chain(&self.chain(chain)?, fold, block)?))
    }

    fn multiply(&mut self, a: Factor<Bytes>, b: Factor<Bytes>) -> Result<Memory> {
        Ok(self.keep(self.gpu.multiply(a.with(self.span(&a.values)?), b.with(self.span(&b.values)?))?))
    }

    fn orthogonalize(&mut self, matrices: &[(Bytes, Shape)]) -> Result<Vec<Memory>> {
        let matrices = matrices.iter().map(|(bytes, shape)| Ok((self.span(bytes)?, *shape)));
        let results = self.gpu.orthogonalize(&matrices.collect::<Result<Vec<_>>>()?)?;
        Ok(results.into_iter().map(|memory| self.keep(memory)).collect())
    }

    fn sum(&mut self, _: &mut Channel, call: Call<'_>, sum: &ExactSum) -> Result<Memory> {
        let pieces = sum.pieces.iter().map(|(bytes, start)| Ok((self.span(bytes)?, *start)));
        let pieces: Vec<_> = pieces.collect::<Result<_>>()?;
        self.keep_exchanged(self.gpu.sum_pieces(call.name, &pieces, sum.len, sum.dtype, sum.divisor)?)
    }

    fn all_to_all(
        &mut self,
        channel: &mut Channel,
        call: Call<'_>,
        sent: &[Vec<Bytes>],
        arrivals: &Arrivals,
    ) -> Result<Memory> {
        let sent: Vec<_> = sent.iter().map(|pieces| self.spans(pieces)).collect::<Result<_>>()?;
        self.keep_exchanged(self.gpu.exchange_pieces(
            call.name,
            &sent,
            &places(arrivals, channel.size()),
            arrivals.len,
        )?)
    }

    fn all_gather(
        &mut self,
        channel: &mut Channel,
        call: Call<'_>,
        own: &[Bytes],
        arrivals: &Arrivals,
    ) -> Result<Memory> {
        let places = places(arrivals, channel.size());
        self.keep_exchanged(self.gpu.gather_pieces(call.name, &self.spans(own)?, &places, arrivals.len)?)
    }

    fn take_over(&mut self, memory: &Memory) -> Result<Memory> {
        match memory {
            Memory::Host(buffer) => Ok(self.keep(self.gpu.upload(buffer)?)),
            Memory::Device(..) => Ok(memory.clone()),
        }
    }

    fn read(&mut self, pieces: &[Bytes]) -> Result<Buffer> {
        if pieces.is_empty() { Ok(Buffer::default()) } else { self.gpu.download(&self.spans(pieces)?) }
    }

    fn exceed(&mut self, chains: &[Chain<Bytes>], limit: f32) -> Result<Vec<bool>> {
        let words = self.gpu.words(chains.len())?;
        for (number, chain) in chains.iter().enumerate() {
            self.gpu.check_chain(&self.chain(chain)?, limit, &words.flag(number), None)?;
        }
        self.gpu.catch_up()?;
        Ok((0..chains.len()).map(|number| words.get(number) != 0).collect())
    }

    fn put_back(&mut self, pieces: &[(Bytes, Range<usize>)]) -> Result<()> {
        let pairs = pieces.iter().map(|(bytes, place)| Ok((self.span(bytes)?, self.packed.span().part(place.clone()))));
        self.gpu.copy_all(pairs.collect::<Result<Vec<_>>>()?.into_iter())
    }

    fn put_result(&mut self, position: usize, chain: &Chain<Bytes>, limit: f32) -> Result<()> {
        let target = (self.bucket.dtype.real(), self.packed.span().part(self.bucket.members[position].range.clone()));
        self.gpu.check_chain(&self.chain(chain)?, limit, &self.exceeded.flag(position), Some(target))
    }

    fn edit_on_host(&mut self, edit: &mut dyn FnMut(&mut [u8]) -> Result<()>) -> Result<()> {
        self.packed.edit_on_host(self.gpu, edit)
    }

    /// The host sees the exchanges confirmed, so an aborted one is an error, and leaves no state behind.
    fn finish(&mut self, call: Call<'_>) -> Result<Vec<usize>> {
        self.gpu.confirm(call.name)?;
        self.packed.mark_end(self.gpu)?;
        self.gpu.catch_up()?;
        Ok((0..self.bucket.members.len()).filter(|&position| self.exceeded.get(position) != 0).collect())
    }
}
