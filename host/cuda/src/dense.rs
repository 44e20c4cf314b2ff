//! A dense bucket's way: packed on the trainer's stream, reduced on the communication stream, and unpacked on the
//! trainer's again. So the trainer's memory is never touched out of the trainer's own order.

use std::ops::Range;
use std::sync::Arc;

use bucketline_collectives::{Error, Result};
use bucketline_kernels::{DType, Op};
use parking_lot::Mutex;

use crate::driver::{DeviceSlice, Event, Flag, Memory, Span, Stream, StreamId};
use crate::gpu::Turn;
use crate::kernels::dense::{Change, GROUP_BYTES, move_values, sum_parts};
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
}

impl Passage {
    /// Where bytes of the bucket lie on the wire.
    fn on_wire(self, bytes: &Range<usize>) -> Range<usize> {
        let place = |offset: usize| offset / self.dtype.real().size() * self.wire.size();
        place(bytes.start)..place(bytes.end)
    }
}

/// A packed bucket. Its memory belongs to the communication stream.
pub struct Parcel {
    memory: Memory,
    passage: Passage,
    /// What the sum has been divided by; none if the values are a final result.
    divided_by: Option<usize>,
    /// When it was packed.
    pub packed: Event,
    /// Its reduction.
    pub stretch: Stretch,
    /// The bytes that go from this rank to others, if NCCL takes the shortest way.
    pub bytes_sent: u64,
}

impl Gpu {
    /// Packs each of `parts`, a gradient or else zeros, into its bytes of a bucket. The last part ends the bucket.
    pub fn pack(
        &self,
        passage: Passage,
        parts: &[(Option<&DeviceSlice>, Range<usize>)],
        overflow: &Flag,
    ) -> Result<Parcel> {
        if parts.iter().any(|(source, range)| source.is_some_and(|source| source.bytes() != range.len())) {
            return Err(Error::Internal("a gradient does not fit its place in a bucket".into()));
        }
        let (stream, others) = self.streams_of(parts.iter().filter_map(|(source, _)| *source))?;
        others.iter().try_for_each(|other| stream.follow(other))?;
        let len = parts.last().map_or(0, |(_, range)| passage.on_wire(range).end);
        let mut memory = Memory::new(&stream, self.in_equal_shares(len))?;
        let pieces: Vec<_> = parts
            .iter()
            .map(|(source, range)| (source.map(DeviceSlice::span), memory.span().part(passage.on_wire(range))))
            .collect();
        let (from, to, divisor, overflow) = (passage.dtype.real(), passage.wire, passage.predivide, Some(overflow));
        move_values(&stream, Change { from, to, multiplier: 1.0, divisor, overflow }, &pieces)?;

        let packed = stream.timed_mark()?;
        others.iter().try_for_each(|other| other.wait_for(&packed))?;
        memory.move_to(&self.stream, &packed)?;
        let stretch = Stretch { start: packed.clone(), end: packed.clone() };
        Ok(Parcel { memory, passage, divided_by: None, packed, stretch, bytes_sent: 0 })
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
        turn.group(|calls| calls.all_gather(self.rank, &shares))
    }

    fn shares_of<'a>(&self, whole: Span<'a>) -> Vec<Span<'a>> {
        whole.cut(std::iter::repeat_n(whole.len() / self.size, self.size))
    }
}

impl Parcel {
    /// Queues its sum over the ranks.
    pub fn all_reduce(&mut self, gpu: &Gpu, name: &str) -> Result<()> {
        let Passage { wire, predivide, is_mean, accumulate_f32, .. } = self.passage;
        let in_order = gpu.size > 1 && accumulate_f32 && wire.accumulator() != wire;
        // A 16-bit sum may overflow where its mean does not. A pre-divided one would lose its small values.
        let divisor = if in_order && is_mean && predivide == 1.0 { gpu.size } else { 1 };
        let data = self.memory.span();
        self.stretch = gpu.collective(name, (), &[data], |turn| {
            if in_order {
                gpu.sum_in_order(turn, wire, data, divisor)
            } else {
                turn.group(|calls| calls.all_reduce(Arithmetic::new(Op::Sum, wire)?, data))
            }
        })?;
        (self.divided_by, self.bytes_sent) = (Some(divisor), gpu.all_reduce_traffic(data.len()));
        Ok(())
    }

    /// Waits for the device and shows the bucket to `reduce`, which says whether it has replaced it by the result.
    pub fn reduce_on_host(&mut self, gpu: &Gpu, reduce: impl FnOnce(&mut [u8]) -> Result<bool>) -> Result<()> {
        let start = gpu.stream.timed_mark()?;
        gpu.on_host(&gpu.stream, self.memory.span(), reduce)?;
        self.stretch = Stretch { start, end: gpu.stream.timed_mark()? };
        Ok(())
    }

    /// The results for `ranges` of the bucket. A mean is over `ranks`, which is known only after the launch.
    pub fn into_portions(self, ranges: impl Iterator<Item = Range<usize>>, ranks: usize) -> Vec<Portion> {
        let Self { memory, passage, divided_by, stretch, .. } = self;
        let factors =
            |by: usize| (passage.predivide * by as f64, if passage.is_mean { ranks.max(1) as f64 } else { 1.0 });
        let (multiplier, divisor) = divided_by.map(factors).filter(|(up, down)| up != down).unwrap_or((1.0, 1.0));
        let change = Change { from: passage.wire, to: passage.dtype.real(), multiplier, divisor, overflow: None };
        let landed = Arc::new(Landed { memory: Mutex::new(memory), change, end: stretch.end });
        ranges
            .map(|range| Portion { landed: Arc::clone(&landed), on_wire: passage.on_wire(&range), bytes: range.len() })
            .collect()
    }
}

struct Landed {
    memory: Mutex<Memory>,
    change: Change<'static>,
    end: Event,
}

/// One parameter's result, still in its bucket.
pub struct Portion {
    landed: Arc<Landed>,
    on_wire: Range<usize>,
    bytes: usize,
}

/// Queues the unpacking of each portion into its target, on the targets' stream, with one launch for a bucket.
pub fn deliver(portions: &[(Portion, DeviceSlice)]) -> Result<()> {
    if portions.iter().any(|(portion, target)| portion.bytes != target.bytes()) {
        return Err(Error::Internal("a result does not fit its gradient".into()));
    }
    for run in portions.chunk_by(|a, b| Arc::ptr_eq(&a.0.landed, &b.0.landed) && a.1.stream() == b.1.stream()) {
        let Landed { memory, change, end } = &*run[0].0.landed;
        let mut memory = memory.lock();
        let stream = Stream::of_trainer(memory.stream().context, run[0].1.stream())?;
        let is_untouched = memory.stream().is_ours();
        let last_use = if is_untouched { end.clone() } else { memory.stream().mark()? };
        memory.move_to(&stream, &last_use)?;
        let pieces: Vec<_> = run
            .iter()
            .map(|(portion, target)| (Some(memory.span().part(portion.on_wire.clone())), target.span()))
            .collect();
        move_values(&stream, *change, &pieces)?;
    }
    Ok(())
}
