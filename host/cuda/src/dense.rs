//! A dense bucket's way: packed on the trainer's stream, reduced on the communication stream, and unpacked on the
//! trainer's again. So the trainer's gradients are never touched out of the trainer's own order, unless the trainer
//! has given the bucket's memory and made them views of it.

use std::ops::Range;
use std::sync::Arc;

use bucketline_collectives::{Error, Result};
use bucketline_kernels::{DType, Op};
use parking_lot::Mutex;

use crate::driver::{DeviceSlice, Event, Memory, Span, Stream, StreamId, Words};
use crate::gpu::Turn;
use crate::kernels::dense::{Change, GROUP_BYTES, Piece, move_values, sum_parts};
use crate::nccl::Arithmetic;
use crate::{Gpu, Stretch};

/// How a bucket's values travel.
#[derive(Clone, Copy)]
pub struct Passage {
    /// The type of the gradients.
    pub dtype: DType,
    /// The real type that they travel in.
    pub wire: DType,
    /// They are divided by this before, and the result multiplied by it.
    pub predivide: f64,
    /// Whether the result is a mean, and not a sum.
    pub is_mean: bool,
    /// Whether 16-bit values are summed in f32 and rounded once, which NCCL's all-reduce does not do.
    pub accumulate_f32: bool,
    /// Whether the ranks sum it where its gradients lie, and so must divide first.
    pub in_place: bool,
    /// This rank's gradients are multiplied by this.
    pub weight: f64,
}

impl Passage {
    /// Whether a bucket that travels so can be summed where its gradients lie.
    pub fn can_be_in_place(self) -> bool {
        self.wire == self.dtype.real() && !self.is_summed_in_order()
    }

    fn is_summed_in_order(self) -> bool {
        self.accumulate_f32 && self.wire.accumulator() != self.wire
    }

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
    passage: Passage,
    /// The number of ranks that it has been divided by, or 1; none if the values are a final result.
    divided_by: Option<usize>,
    /// When it was packed.
    pub packed: Event,
    /// Its reduction.
    pub stretch: Stretch,
    /// The bytes that go from this rank to others, if NCCL takes the shortest way.
    pub bytes_sent: u64,
}

impl Gpu {
    /// Packs each of `parts`, a gradient or else zeros, into its bytes of a bucket, and queues the bucket's sum over the
    /// ranks. The last part ends the bucket. If the trainer gives its `memory`, gradients may be there already.
    pub fn all_reduce_bucket(
        &self,
        name: &str,
        passage: Passage,
        parts: &[Part<'_>],
        memory: Option<&DeviceSlice>,
        overflows: &Words,
    ) -> Result<PackedBucket> {
        // An f16 sum may overflow where its mean does not, and a sum in place gets no later pass. A pre-divided one
        // would lose its small values.
        let divides_first = (passage.wire == DType::F16 && !passage.is_summed_in_order()) || passage.in_place;
        let ranks = if divides_first && passage.is_mean && passage.predivide == 1.0 { self.size } else { 1 };
        let mut packed_bucket = self.pack(passage, parts, memory, ranks, overflows)?;
        packed_bucket.all_reduce(self, name, ranks).map(|()| packed_bucket)
    }

    /// Packs a bucket likewise, waits for the device, and shows the bucket to `reduce`. If that does not say that it
    /// has replaced it by the result, its sum is queued.
    pub fn reduce_bucket_on_host(
        &self,
        name: &str,
        passage: Passage,
        parts: &[Part<'_>],
        overflows: &Words,
        reduce: impl FnOnce(&mut [u8]) -> Result<bool>,
    ) -> Result<PackedBucket> {
        let (mut packed_bucket, mut is_done) = (self.pack(passage, parts, None, 1, overflows)?, false);
        let start = self.stream.timed_mark()?;
        self.on_host(&self.stream, packed_bucket.buffer.span(), |values| {
            reduce(values).inspect(|&done| is_done = done)
        })?;
        packed_bucket.stretch = Stretch { start, end: self.stream.timed_mark()? };
        if is_done { Ok(packed_bucket) } else { packed_bucket.all_reduce(self, name, 1).map(|()| packed_bucket) }
    }

    /// The values are divided by `ranks`.
    fn pack(
        &self,
        passage: Passage,
        parts: &[Part<'_>],
        memory: Option<&DeviceSlice>,
        ranks: usize,
        overflows: &Words,
    ) -> Result<PackedBucket> {
        let len = parts.last().map_or(0, |part| passage.on_wire(&part.bytes).end);
        if memory.is_some_and(|memory| memory.bytes() != len || !passage.in_place) {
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
            None if passage.in_place => Buffer::Own(Memory::new(&stream, len)?),
            None => Buffer::Own(Memory::new(&stream, self.in_equal_shares(len))?),
        };
        let pieces: Vec<_> = parts
            .iter()
            .map(|part| Piece {
                source: part.gradient.map(DeviceSlice::span),
                target: buffer.span().part(passage.on_wire(&part.bytes)),
                word: part.word,
            })
            .collect();
        let (from, to, divisor, overflows) = (passage.dtype.real(), passage.wire, passage.predivide, Some(overflows));
        move_values(
            &stream,
            Change { from, to, multiplier: passage.weight / ranks as f64, divisor, overflows },
            &pieces,
        )?;

        let packed = stream.timed_mark()?;
        others.iter().try_for_each(|other| other.wait_for(&packed))?;
        buffer.move_to(&self.stream, &packed)?;
        let stretch = Stretch { start: packed.clone(), end: packed.clone() };
        Ok(PackedBucket { buffer, passage, divided_by: None, packed, stretch, bytes_sent: 0 })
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
    pub(crate) fn sum_in_order(&self, turn: &Turn<'_>, dtype: DType, data: Span<'_>, divisor: usize) -> Result<()> {
        let received = Memory::new(&self.stream, data.len())?;
        let (shares, parts) = (self.shares_of(data), self.shares_of(received.span()));
        turn.group(|calls| calls.all_to_all(&shares, &parts))?;
        sum_parts(&self.stream, dtype, received.span(), divisor, shares[self.rank])?;
        turn.group(|calls| calls.all_gather(shares[self.rank], &shares))
    }

    fn shares_of<'a>(&self, whole: Span<'a>) -> Vec<Span<'a>> {
        whole.cut(std::iter::repeat_n(whole.len() / self.size, self.size))
    }
}

impl PackedBucket {
    /// Queues its sum over the ranks. Packing has divided it by `divided_by`.
    fn all_reduce(&mut self, gpu: &Gpu, name: &str, divided_by: usize) -> Result<()> {
        let Passage { wire, predivide, is_mean, .. } = self.passage;
        let in_order = gpu.size > 1 && self.passage.is_summed_in_order();
        let divisor = if in_order && is_mean && predivide == 1.0 { gpu.size } else { 1 };
        let in_use = if let Buffer::Trainers(slice) = &self.buffer { Some(slice.clone()) } else { None };
        let data = self.buffer.span();
        self.stretch = gpu.collective(name, &gpu.stream, in_use, |turn| {
            if in_order {
                gpu.sum_in_order(turn, wire, data, divisor)
            } else {
                turn.group(|calls| calls.all_reduce(Arithmetic::new(Op::Sum, wire)?, data))
            }
        })?;
        (self.divided_by, self.bytes_sent) = (Some(divided_by * divisor), gpu.all_reduce_traffic(data.len()));
        Ok(())
    }

    /// The results for `ranges` of the bucket, times `factor`. That and the `ranks` of a mean are known only after the
    /// launch.
    pub fn into_portions(self, ranges: impl Iterator<Item = Range<usize>>, ranks: usize, factor: f64) -> Vec<Portion> {
        let Self { buffer, passage, divided_by, stretch, .. } = self;
        let factors = |by: usize| {
            (passage.predivide * by as f64 * factor, if passage.is_mean { ranks.max(1) as f64 } else { 1.0 })
        };
        let (multiplier, divisor) = divided_by.map(factors).filter(|(up, down)| up != down).unwrap_or((1.0, 1.0));
        // A division takes a 16-bit kernel longer than its memory does, and by a power of two the product is the same.
        let is_power_of_two = (divisor as usize).is_power_of_two();
        let (multiplier, divisor) = if is_power_of_two { (multiplier / divisor, 1.0) } else { (multiplier, divisor) };
        let change = Change { from: passage.wire, to: passage.dtype.real(), multiplier, divisor, overflows: None };
        let landed = Arc::new(Landed { buffer: Mutex::new(buffer), change, end: stretch.end });
        ranges
            .map(|range| Portion { landed: Arc::clone(&landed), on_wire: passage.on_wire(&range), bytes: range.len() })
            .collect()
    }
}

struct Landed {
    buffer: Mutex<Buffer>,
    change: Change<'static>,
    end: Event,
}

/// One parameter's result, still in its bucket.
pub struct Portion {
    landed: Arc<Landed>,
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
        for run in portions.chunk_by(|a, b| Arc::ptr_eq(&a.0.landed, &b.0.landed)) {
            let Landed { buffer, change, end } = &*run[0].0.landed;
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
        self.spoil_if_aborted(&stream, &portions.iter().map(|(_, target)| target.span()).collect::<Vec<_>>())
    }
}
