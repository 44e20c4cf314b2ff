//! A dense bucket's way: packed on the trainer's stream, reduced on the communication stream, and unpacked on the
//! trainer's again. So the trainer's gradients are never touched out of the trainer's own order, unless the trainer
//! has given the bucket's memory and made them views of it.

use std::ops::Range;
use std::sync::Arc;

use bucketline_collectives::{Error, Result};
use bucketline_core::{Scaling, Sum};
use bucketline_kernels::{DType, Op};
use parking_lot::Mutex;

use crate::driver::{DeviceSlice, Event, Memory, Span, Stream, StreamId, Words};
use crate::gpu::NcclScope;
use crate::kernels::dense::{Change, GROUP_BYTES, Piece, move_values, sum_parts};
use crate::nccl::Arithmetic;
use crate::{Gpu, Interval};

/// How gradients get into a bucket.
#[derive(Clone, Copy)]
pub struct Packing {
    /// Their type.
    pub dtype: DType,
    /// The real type that they travel in.
    pub wire: DType,
    /// They are scaled by this first.
    pub scaling: Scaling,
    /// Whether the ranks sum the bucket where its gradients lie.
    pub in_place: bool,
}

impl Packing {
    /// Where bytes of the bucket lie on the wire.
    fn on_wire(self, bytes: &Range<usize>) -> Range<usize> {
        let place = |offset: usize| offset / self.dtype.real().size() * self.wire.size();
        place(bytes.start)..place(bytes.end)
    }
}

/// One parameter in a bucket.
pub struct Part<'a> {
    /// None for zeros.
    pub gradient: Option<&'a DeviceSlice>,
    /// Its place.
    pub bytes: Range<usize>,
    /// The number of the word that is set if it is infinite or NaN on the wire.
    pub word: usize,
}

/// Where a bucket lies.
enum Buffer {
    Own(Memory),
    Trainers(DeviceSlice),
}

impl Buffer {
    fn span(&self) -> Span<'_> {
        match self {
            Self::Own(memory) => memory.span(),
            Self::Trainers(slice) => slice.span(),
        }
    }

    /// Hands it to `stream`, once `last_use` has come.
    fn move_to(&mut self, stream: &Stream, last_use: &Event) -> Result<()> {
        match self {
            Self::Own(memory) => memory.move_to(stream, last_use),
            Self::Trainers(_) => stream.wait_for(last_use),
        }
    }
}

/// A packed bucket. Its memory belongs to the communication stream.
pub struct PackedBucket {
    buffer: Buffer,
    packing: Packing,
    /// What its sum is still to be divided by.
    divisor: usize,
    /// When it was packed.
    pub packed: Event,
    /// Its reduction.
    pub interval: Interval,
    /// The bytes that go from this rank to others, if NCCL takes the shortest way.
    pub bytes_sent: u64,
}

impl Gpu {
    /// Packs each of `parts`, a gradient or else zeros, into its bytes of a bucket. The last part ends the bucket. If the
    /// trainer gives its `memory`, gradients may be there already.
    pub fn pack(
        &self,
        packing: Packing,
        parts: &[Part<'_>],
        memory: Option<&DeviceSlice>,
        overflows: &Words,
    ) -> Result<PackedBucket> {
        let len = parts.last().map_or(0, |part| packing.on_wire(&part.bytes).end);
        if memory.is_some_and(|memory| memory.bytes() != len || !packing.in_place) {
            return Err(Error::Internal("a bucket does not fit the memory that it was given".into()));
        }
        if parts.iter().any(|part| part.gradient.is_some_and(|gradient| gradient.bytes() != part.bytes.len())) {
            return Err(Error::Internal("a gradient does not fit its place in a bucket".into()));
        }
        let (stream, others) =
            self.streams_of(memory.into_iter().chain(parts.iter().filter_map(|part| part.gradient)))?;
        others.iter().try_for_each(|other| stream.follow(other))?;
        let mut buffer = match memory {
            Some(slice) => Buffer::Trainers(slice.clone()),
            None if packing.in_place => Buffer::Own(Memory::new(&stream, len)?),
            None => Buffer::Own(Memory::new(&stream, self.in_equal_shares(len))?),
        };
        let pieces: Vec<_> = parts
            .iter()
            .map(|part| Piece {
                source: part.gradient.map(DeviceSlice::span),
                target: buffer.span().part(packing.on_wire(&part.bytes)),
                word: part.word,
            })
            .collect();
        let (from, to, Scaling { multiplier, divisor }) = (packing.dtype.real(), packing.wire, packing.scaling);
        move_values(&stream, Change { from, to, multiplier, divisor, overflows: Some(overflows) }, &pieces)?;

        let packed = stream.timed_mark()?;
        others.iter().try_for_each(|other| other.wait_for(&packed))?;
        buffer.move_to(&self.stream, &packed)?;
        let interval = Interval { start: packed.clone(), end: packed.clone() };
        Ok(PackedBucket { buffer, packing, divisor: 1, packed, interval, bytes_sent: 0 })
    }

    /// A stream to read `slices` on, and the other streams that some of them are ready on.
    pub(crate) fn streams_of<'a>(
        &self,
        slices: impl Iterator<Item = &'a DeviceSlice>,
    ) -> Result<(Stream, Vec<Stream>)> {
        let mut ids: Vec<StreamId> = Vec::new();
        for slice in slices {
            ids.extend((!ids.contains(&slice.stream())).then_some(slice.stream()));
        }
        let mut streams: Vec<Stream> = ids.into_iter().map(|id| self.trainer(id)).collect::<Result<_>>()?;
        Ok((streams.pop().unwrap_or_else(|| self.stream.clone()), streams))
    }

    /// `len`, raised so that [`Self::sum_in_order`] can share it out.
    pub(crate) fn in_equal_shares(&self, len: usize) -> usize {
        len.next_multiple_of(self.size * GROUP_BYTES)
    }

    /// What a rank sends to all-reduce `len` bytes.
    pub(crate) fn all_reduce_traffic(&self, len: usize) -> u64 {
        (2 * len / self.size * (self.size - 1)) as u64
    }

    /// An all-reduce with the CPU's formula: each rank gets its share from all, sums that in rank order and in the
    /// accumulator type, divides, and gives it to all. It moves as many bytes as a ring.
    pub(crate) fn sum_in_order(
        &self,
        scope: &NcclScope<'_>,
        dtype: DType,
        data: Span<'_>,
        divisor: usize,
    ) -> Result<()> {
        let received = Memory::new(&self.stream, data.len())?;
        let (shares, parts) = (self.shares_of(data), self.shares_of(received.span()));
        scope.group(|calls| calls.all_to_all(&shares, &parts))?;
        sum_parts(&self.stream, dtype, received.span(), divisor, shares[self.rank])?;
        scope.group(|calls| calls.all_gather(shares[self.rank], &shares))
    }

    fn shares_of<'a>(&self, whole: Span<'a>) -> Vec<Span<'a>> {
        whole.cut(std::iter::repeat_n(whole.len() / self.size, self.size))
    }
}

impl PackedBucket {
    /// Queues its sum over the ranks.
    pub fn all_reduce(&mut self, gpu: &Gpu, name: &str, Sum { divisor, rounds_each }: Sum) -> Result<()> {
        let wire = self.packing.wire;
        // NCCL's all-reduce neither sums in a wider type nor divides.
        let in_order = gpu.size > 1 && !rounds_each && wire.accumulator() != wire;
        let in_use = if let Buffer::Trainers(slice) = &self.buffer { Some(slice.clone()) } else { None };
        let data = self.buffer.span();
        self.interval = gpu.collective(name, &gpu.stream, in_use, |scope| {
            if in_order {
                gpu.sum_in_order(scope, wire, data, divisor)
            } else {
                scope.group(|calls| calls.all_reduce(Arithmetic::new(Op::Sum, wire)?, data))
            }
        })?;
        (self.divisor, self.bytes_sent) = (if in_order { 1 } else { divisor }, gpu.all_reduce_traffic(data.len()));
        Ok(())
    }

    /// Its bytes, for a policy's own reduction.
    pub fn span(&self) -> Span<'_> {
        self.buffer.span()
    }

    /// Waits for the device, and shows the bucket to `edit`.
    pub fn edit_on_host(&self, gpu: &Gpu, edit: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
        gpu.on_host(&gpu.stream, self.span(), |values| edit(values).map(|()| true))
    }

    /// A policy's own reduction begins with the work that is queued from now on.
    pub fn mark_start(&mut self, gpu: &Gpu) -> Result<()> {
        gpu.stream.timed_mark().map(|start| self.interval.start = start)
    }

    /// It ends with the work that has been queued.
    pub fn mark_end(&mut self, gpu: &Gpu) -> Result<()> {
        gpu.stream.timed_mark().map(|end| self.interval.end = end)
    }

    /// The results for `ranges` of the bucket, which are scaled as they are unpacked.
    pub fn into_portions(self, ranges: impl Iterator<Item = Range<usize>>, scaling: Scaling) -> Vec<Portion> {
        let Self { buffer, packing, divisor, interval, .. } = self;
        let (multiplier, divisor) = (scaling.multiplier, scaling.divisor * divisor as f64);
        // A division takes a 16-bit kernel longer than its memory does, and by a power of two the product is the same.
        let is_power_of_two = (divisor as usize).is_power_of_two();
        let (multiplier, divisor) = if is_power_of_two { (multiplier / divisor, 1.0) } else { (multiplier, divisor) };
        let change = Change { from: packing.wire, to: packing.dtype.real(), multiplier, divisor, overflows: None };
        let summed = Arc::new(Summed { buffer: Mutex::new(buffer), change, end: interval.end });
        ranges
            .map(|range| Portion { summed: Arc::clone(&summed), on_wire: packing.on_wire(&range), bytes: range.len() })
            .collect()
    }
}

struct Summed {
    buffer: Mutex<Buffer>,
    change: Change<'static>,
    end: Event,
}

/// One parameter's result, still in its bucket.
pub struct Portion {
    summed: Arc<Summed>,
    on_wire: Range<usize>,
    bytes: usize,
}

impl Gpu {
    /// Queues the unpacking of each portion into its target, on the targets' stream, with one launch for a bucket. It
    /// must follow [`Self::confirm`], so that the targets become NaN if any rank has aborted.
    pub fn deliver(&self, portions: &[(Portion, DeviceSlice)]) -> Result<()> {
        if portions.iter().any(|(portion, target)| portion.bytes != target.bytes()) {
            return Err(Error::Internal("a result does not fit its gradient".into()));
        }
        let Some((_, first)) = portions.first() else { return Ok(()) };
        let stream = self.trainer(first.stream())?;
        for run in portions.chunk_by(|a, b| Arc::ptr_eq(&a.0.summed, &b.0.summed)) {
            let Summed { buffer, change, end } = &*run[0].0.summed;
            let mut buffer = buffer.lock();
            buffer.move_to(&stream, end)?;
            let is_unchanged = (change.multiplier, change.divisor) == (1.0, 1.0);
            let pieces: Vec<_> = run
                .iter()
                .map(|(portion, target)| (buffer.span().part(portion.on_wire.clone()), target.span()))
                .filter(|(result, target)| !is_unchanged || result.address() != target.address())
                .map(|(result, target)| Piece::new(result, target))
                .collect();
            move_values(&stream, *change, &pieces)?;
        }
        self.poison_if_aborted(&stream, &portions.iter().map(|(_, target)| target.span()).collect::<Vec<_>>())
    }
}
