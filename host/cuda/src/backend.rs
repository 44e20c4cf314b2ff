//! The collectives of `torch.distributed`, straight on the trainer's tensors.

use std::sync::{Arc, Weak};

use bucketline_collectives::{Call, Channel, Error, Result};
use bucketline_kernels::{DType, Op};
use parking_lot::Mutex;

use crate::Gpu;
use crate::driver::{DeviceSlice, Event, Memory, Span, Stream, StreamId};
use crate::gpu::NcclScope;
use crate::kernels::abort::poison;
use crate::nccl::Arithmetic;

/// A collective with its tensors. A list has one for each rank.
#[derive(Clone)]
#[allow(missing_docs)]
pub enum Collective {
    AllReduce { op: Op, dtype: DType, data: DeviceSlice },
    Reduce { op: Op, dtype: DType, root: usize, data: DeviceSlice },
    ReduceScatter { op: Op, dtype: DType, inputs: Vec<DeviceSlice>, output: DeviceSlice },
    Broadcast { root: usize, data: DeviceSlice },
    AllGather { input: DeviceSlice, outputs: Vec<DeviceSlice> },
    AllToAll { inputs: Vec<DeviceSlice>, outputs: Vec<DeviceSlice> },
}

/// What the ranks must agree on for a [`Collective`]. NCCL checks none of it, and hangs or writes garbage.
pub struct CallSignature {
    text: String,
    /// The bytes that go to each rank and come from each, where those may differ.
    traffic: Option<(Vec<usize>, Vec<usize>)>,
}

/// A [`Collective`] that is queued on the communication stream.
pub struct InBackground {
    /// Comes when it has ended.
    pub done: Event,
    tensors_stream: Stream,
    /// The watchdog holds them until the end.
    tensors: Weak<Mutex<Option<Collective>>>,
}

impl InBackground {
    /// Holds the later work of the trainer's `stream` back until the end. If the call was made on that stream,
    /// its tensors are let go, as after a blocking call, so that a host that runs ahead does not pile them up.
    pub fn precede(&self, gpu: &Gpu, stream: StreamId) -> Result<()> {
        let stream = gpu.trainer(stream)?;
        stream.wait_for(&self.done)?;
        if stream.is(&self.tensors_stream) {
            drop(self.tensors.upgrade().and_then(|tensors| tensors.lock().take()));
        }
        Ok(())
    }
}

fn lengths(slices: &[DeviceSlice]) -> Vec<usize> {
    slices.iter().map(DeviceSlice::bytes).collect()
}

fn spans(slices: &[DeviceSlice]) -> Vec<Span<'_>> {
    slices.iter().map(DeviceSlice::span).collect()
}

impl CallSignature {
    /// A collective call on the CPU channel.
    pub fn agree(&self, channel: &mut Channel, call: Call<'_>) -> Result<()> {
        let about = format!("{}; on CUDA, {}", call.about, self.text);
        let call = Call { about: &about, ..call };
        let Some(traffic) = &self.traffic else { return channel.barrier(call) };
        let all = channel.gather_messages(call, traffic)?;
        let mut pairs = (0..all.len()).flat_map(|from| (0..all.len()).map(move |to| (from, to)));
        pairs.find(|&(from, to)| all[from].0[to] != all[to].1[from]).map_or(Ok(()), |(from, to)| {
            let (sent, expected) = (all[from].0[to], all[to].1[from]);
            let name = call.name;
            Err(Error::Mismatch(format!(
                "in {name}, rank {from} sends {sent} bytes to rank {to}, which expects {expected}"
            )))
        })
    }
}

impl Collective {
    /// Fails if the arguments make no sense on `gpu`, or NCCL lacks the reduction.
    pub fn signature(&self, gpu: &Gpu) -> Result<CallSignature> {
        let one_each = |list: &[DeviceSlice], own: Option<&DeviceSlice>| match list.len() {
            count if count != gpu.size => {
                Err(Error::Invalid(format!("a group of {} needs one tensor for each rank, not {count}", gpu.size)))
            }
            _ if own.is_some_and(|own| own.bytes() != list[gpu.rank].bytes()) => {
                Err(Error::Invalid(format!("tensor {} of the list is not the size of this rank's own", gpu.rank)))
            }
            _ => Ok(lengths(list)),
        };
        let reduction = |op: Op, dtype| Arithmetic::new(op, dtype).map(|_| op);
        let (text, traffic) = match self {
            Self::AllReduce { op, dtype, data } => {
                (format!("{}, {} bytes", reduction(*op, *dtype)?, data.bytes()), None)
            }
            Self::Reduce { op, dtype, root, data } => {
                (format!("{} to rank {root}, {} bytes", reduction(*op, *dtype)?, data.bytes()), None)
            }
            Self::ReduceScatter { op, dtype, inputs, output } => {
                (format!("{}, {:?} bytes", reduction(*op, *dtype)?, one_each(inputs, Some(output))?), None)
            }
            Self::Broadcast { root, data } => (format!("from rank {root}, {} bytes", data.bytes()), None),
            Self::AllGather { input, outputs } => (format!("{:?} bytes", one_each(outputs, Some(input))?), None),
            Self::AllToAll { inputs, outputs } => {
                ("any lengths".into(), Some((one_each(inputs, None)?, one_each(outputs, None)?)))
            }
        };
        Ok(CallSignature { text, traffic })
    }

    /// Queues it on its tensors' stream, which orders it with no event. Its [signature](Self::signature) must have been
    /// checked.
    pub fn launch(&self, gpu: &Gpu, name: &str) -> Result<()> {
        self.launch_on(gpu, name, &self.trainers_stream(gpu)?, ()).map(drop)
    }

    /// Queues it on the communication stream, after the work that its tensors' stream has now, and keeps them alive
    /// while the device may need them.
    pub fn launch_in_background(&self, gpu: &Gpu, name: &str) -> Result<InBackground> {
        let (tensors_stream, in_use) = (self.trainers_stream(gpu)?, Arc::new(Mutex::new(Some(self.clone()))));
        gpu.stream.follow(&tensors_stream)?;
        let tensors = Arc::downgrade(&in_use);
        Ok(InBackground { done: self.launch_on(gpu, name, &gpu.stream, in_use)?, tensors_stream, tensors })
    }

    /// All of one call's tensors are ready on the same.
    fn trainers_stream(&self, gpu: &Gpu) -> Result<Stream> {
        let (inputs, outputs) = self.tensors(gpu.rank);
        Ok(gpu.streams_of(inputs.iter().chain(outputs))?.0)
    }

    fn launch_on(&self, gpu: &Gpu, name: &str, stream: &Stream, in_use: impl Send + 'static) -> Result<Event> {
        let interval = gpu.collective(name, stream, in_use, |scope| {
            self.queue(gpu.rank, scope)?;
            if gpu.size == 1 { Ok(()) } else { poison(stream, gpu.aborted(), &spans(self.tensors(gpu.rank).1)) }
        })?;
        Ok(interval.end)
    }

    /// Those that are only read on `rank`, and those that are written.
    fn tensors(&self, rank: usize) -> (&[DeviceSlice], &[DeviceSlice]) {
        use std::slice::from_ref;
        match self {
            Self::Reduce { root, data, .. } if *root != rank => (from_ref(data), &[]),
            Self::Broadcast { root, data } if *root == rank => (from_ref(data), &[]),
            Self::AllReduce { data, .. } | Self::Reduce { data, .. } | Self::Broadcast { data, .. } => {
                (&[], from_ref(data))
            }
            Self::ReduceScatter { inputs, output, .. } => (inputs, from_ref(output)),
            Self::AllGather { input, outputs } => (from_ref(input), outputs),
            Self::AllToAll { inputs, outputs } => (inputs, outputs),
        }
    }

    fn queue(&self, rank: usize, scope: &NcclScope<'_>) -> Result<()> {
        let stream = scope.stream;
        match self {
            Self::AllReduce { op, dtype, data } => {
                scope.group(|calls| calls.all_reduce(Arithmetic::new(*op, *dtype)?, data.span()))
            }
            Self::Reduce { op, dtype, root, data } => {
                scope.group(|calls| calls.reduce(Arithmetic::new(*op, *dtype)?, *root, data.span(), data.span()))
            }
            Self::Broadcast { root, data } => scope.group(|calls| calls.broadcast(*root, data.span(), data.span())),
            Self::ReduceScatter { op, dtype, inputs, output } => {
                let (how, inputs, output) = (Arithmetic::new(*op, *dtype)?, spans(inputs), output.span());
                let is_in_place = inputs[rank].address() == output.address() && Span::joined(&inputs).is_some();
                let is_fit = Span::joined(&inputs).is_some() && (is_in_place || !overlap(&inputs, &[output]));
                in_one_piece(stream, &inputs, is_fit, |parts| {
                    scope.group(|calls| match Span::joined(parts) {
                        Some(whole) => calls.reduce_scatter(how, whole, output),
                        None => {
                            parts.iter().enumerate().try_for_each(|(root, &part)| calls.reduce(how, root, part, output))
                        }
                    })
                })
            }
            Self::AllGather { input, outputs } => {
                let (input, outputs) = (input.span(), spans(outputs));
                let is_in_place = input.address() == outputs[rank].address();
                if Span::joined(&outputs).is_some() && (is_in_place || !overlap(&[input], &outputs)) {
                    return scope.group(|calls| calls.all_gather(input, &outputs));
                }
                with_room_for(stream, &outputs, |parts| {
                    scope.group(|calls| calls.all_gather(input, parts))?;
                    copy_each(stream, parts, &outputs)
                })
            }
            Self::AllToAll { inputs, outputs } => {
                let (inputs, outputs) = (spans(inputs), spans(outputs));
                in_one_piece(stream, &inputs, !overlap(&inputs, &outputs), |inputs| {
                    scope.group(|calls| calls.all_to_all(inputs, &outputs))
                })
            }
        }
    }
}

fn overlap(inputs: &[Span<'_>], outputs: &[Span<'_>]) -> bool {
    inputs.iter().any(|input| outputs.iter().any(|&output| input.overlaps(output)))
}

/// Shows `parts` to `work`: as they are if `is_fit`, and else as a copy in which they lie end to end. Which NCCL call
/// is made then depends on their lengths alone, which all ranks share, and not on where they lie on this one.
fn in_one_piece(
    stream: &Stream,
    parts: &[Span<'_>],
    is_fit: bool,
    work: impl FnOnce(&[Span<'_>]) -> Result<()>,
) -> Result<()> {
    if is_fit {
        return work(parts);
    }
    with_room_for(stream, parts, |copies| copy_each(stream, parts, copies).and_then(|()| work(copies)))
}

/// Gives `work` spans of the lengths of `parts` that lie end to end, with any contents.
fn with_room_for(stream: &Stream, parts: &[Span<'_>], work: impl FnOnce(&[Span<'_>]) -> Result<()>) -> Result<()> {
    let lengths = parts.iter().map(|part| part.len());
    work(&Memory::new(stream, lengths.clone().sum())?.span().cut(lengths))
}

fn copy_each(stream: &Stream, sources: &[Span<'_>], targets: &[Span<'_>]) -> Result<()> {
    sources.iter().zip(targets).try_for_each(|(&source, &target)| stream.copy(source, target))
}
