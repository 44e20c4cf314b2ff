//! Launches the kernels of kernels/chain.cu and kernels/largest.cu. Each call panics if a span is too short for it.

use bucketline_collectives::{Error, Result};
use bucketline_kernels::DType;
use bucketline_kernels::compress::{Chain, Dither, Fold, Link, MAX_LINKS, Operand, Packing, Rounding};
use bytemuck::{Pod, Zeroable};

use super::{address_of, blocks_for, launch};
use crate::driver::{Flag, Memory, Span, Stream};

/// The values that a thread works on, and the threads in a warp.
const RUN: usize = 8;
const LANES: usize = 32;
/// A team folds at most this many values.
const SEGMENT: usize = 4096;

/// The kinds of operand beside the float types, and the operations beside `Binary`, as in kernels/values.cuh.
const QUANTIZED: u32 = 4;
const LARGEST: u32 = 5;
const CONSTANT: u32 = 6;
const NOISE: u32 = 7;
const STRIDED: u32 = 8;
const FIRST_UNARY: u32 = 6;
const TAKE: u32 = 10;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Form {
    kind: u32,
    block: u32,
    size: u32,
    block_bytes: u32,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct RawLink {
    address: u64,
    number: u64,
    strides: [u64; 2],
    form: Form,
    parts: u32,
    fold: u32,
    operation: u32,
    is_reversed: u32,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct RawChain {
    len: u64,
    count: u64,
    links: [RawLink; MAX_LINKS + 1],
}

/// A chain, and the words that follow it in a kernel's arguments.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
struct WithChain<W>(RawChain, W);

impl Form {
    fn of(packing: Packing) -> Result<Self> {
        let (kind, size) = match packing {
            Packing::Cast(DType::F16) => (0, 0),
            Packing::Cast(DType::BF16) => (1, 0),
            Packing::Cast(DType::F32) => (2, 0),
            Packing::Cast(DType::F64) => (3, 0),
            Packing::Cast(other) => return Err(Error::Internal(format!("a program got values of {other}"))),
            Packing::Quantize { bits, .. } => (QUANTIZED, bits),
            Packing::TopK { k, .. } => (LARGEST, k),
        };
        let block = packing.block();
        Ok(Self { kind, block: block as u32, size: size as u32, block_bytes: packing.bytes(block) as u32 })
    }

    fn words(self) -> [u64; 2] {
        bytemuck::cast(self)
    }
}

impl RawLink {
    /// For a chain of `len` values, which is not 0.
    fn reading(operand: &Operand<Span<'_>>, len: usize, operation: u32) -> Result<Self> {
        let of_kind =
            |kind, number| Self { form: Form { kind, ..Form::default() }, number, parts: 1, ..Self::default() };
        let link = match *operand {
            Operand::Constant(value) => of_kind(CONSTANT, value.to_bits().into()),
            Operand::Noise(seed) => of_kind(NOISE, seed),
            Operand::Strided { bytes, columns, strides } => {
                let last = (len - 1) / columns * strides[0] + (columns.min(len) - 1) * strides[1];
                assert!(last < bytes.len() / size_of::<f32>());
                let strides = strides.map(|stride| stride as u64);
                Self { address: bytes.address(), strides, ..of_kind(STRIDED, columns as u64) }
            }
            Operand::Packed { bytes, packing, parts, stride, fold } => {
                assert!(parts > 0 && (parts - 1) * stride + packing.bytes(len) <= bytes.len());
                let (address, form, parts, fold) = (bytes.address(), Form::of(packing)?, parts as u32, fold as u32);
                Self { address, number: stride as u64, form, parts, fold, ..Self::default() }
            }
        };
        Ok(Self { operation, ..link })
    }
}

/// # Safety
///
/// `words` are those that follow the chain in the arguments of the kernel `name`, and name memory that is as it expects.
unsafe fn launch_chain<const N: usize>(
    stream: &Stream,
    name: &str,
    threads: usize,
    chain: &Chain<Span<'_>>,
    words: [u64; N],
) -> Result<()> {
    if chain.len == 0 {
        return Ok(());
    }
    let mut raw = RawChain { len: chain.len as u64, count: chain.links.len() as u64 + 1, ..RawChain::default() };
    raw.links[0] = RawLink::reading(&chain.first, chain.len, TAKE)?;
    for (number, link) in chain.links.iter().enumerate() {
        raw.links[number + 1] = match *link {
            Link::Unary(unary) => RawLink { operation: FIRST_UNARY + unary as u32, ..RawLink::default() },
            Link::Binary { operation, ref operand, is_reversed } => {
                RawLink { is_reversed: is_reversed.into(), ..RawLink::reading(operand, chain.len, operation as u32)? }
            }
        };
    }
    // SAFETY: the chain mirrors the kernel's and reads only within its spans, and the caller vouches for the rest.
    unsafe { launch(stream, name, blocks_for(threads), &WithChain(raw, words)) }
}

/// The binary logarithm of the lanes that work on `values` together.
fn team_bits(values: usize) -> u32 {
    values.div_ceil(RUN).next_power_of_two().min(LANES).ilog2()
}

/// Writes the values into `target`, if there is one. The flag is set if one is NaN or its magnitude exceeds the limit.
pub fn store(
    stream: &Stream,
    chain: &Chain<Span<'_>>,
    target: Option<(DType, Span<'_>)>,
    limit: Option<(f32, &Flag)>,
) -> Result<()> {
    assert!(target.is_none_or(|(dtype, span)| span.len() == chain.len * dtype.size()));
    let (address, dtype) = target.map_or((0, DType::F32), |(dtype, span)| (span.address(), dtype));
    let (limit, flag) = limit.unzip();
    let kind = Form::of(Packing::Cast(dtype))?.kind.into();
    let words = [address, kind, address_of(flag), f64::from(limit.unwrap_or(0.0)).to_bits()];
    // SAFETY: the words are those of `StoreArgs`, and the target's length was checked.
    unsafe { launch_chain(stream, "store_chain", chain.len.div_ceil(RUN), chain, words) }
}

/// The bytes are as many as on the CPU, but in an order of the device's own.
pub fn pack(stream: &Stream, chain: &Chain<Span<'_>>, packing: Packing, dither: Dither) -> Result<Memory> {
    let (packed, [form, more]) = (Memory::new(stream, packing.bytes(chain.len))?, Form::of(packing)?.words());
    let blocks = chain.len.div_ceil(packing.block());
    match packing {
        Packing::Cast(dtype) => store(stream, chain, Some((dtype, packed.span())), None)?,
        Packing::Quantize { block, rounding, .. } => {
            let (team, is_stochastic) = (team_bits(block), u64::from(rounding == Rounding::Stochastic));
            let words = [form, more, packed.address(), team.into(), is_stochastic, dither.seed, dither.first as u64];
            // SAFETY: the words are those of `QuantizeArgs`, and the target has room for the chain.
            unsafe { launch_chain(stream, "quantize_chain", blocks << team, chain, words) }?;
        }
        Packing::TopK { .. } => {
            // The selection reads each value five times.
            let values = pack(stream, chain, Packing::F32, dither)?;
            let words = [form, more, values.address(), chain.len as u64, packed.address()];
            // SAFETY: the words are those of `LargestArgs`, and both memories have the chain's length.
            unsafe { launch(stream, "select_largest", blocks, &words) }?;
        }
    }
    Ok(packed)
}

/// An f32 for each `block`.
pub fn fold(stream: &Stream, chain: &Chain<Span<'_>>, fold: Fold, block: usize) -> Result<Memory> {
    let block = block.min(chain.len).max(1);
    let (blocks, segments, team) = (chain.len.div_ceil(block), block.div_ceil(SEGMENT), team_bits(block));
    let totals = Memory::new(stream, if segments > 1 { blocks * segments * size_of::<f64>() } else { 0 })?;
    let target = Memory::new(stream, blocks * size_of::<f32>())?;
    let [block, count, segment, each] = [block, blocks, SEGMENT, segments].map(|number| number as u64);
    let words =
        [(fold == Fold::Max).into(), block, count, segment, each, team.into(), totals.address(), target.address()];
    // SAFETY: the words are those of `FoldArgs`, and both memories were made for its counts.
    unsafe {
        launch_chain(stream, "fold_chain", (blocks * segments) << team, chain, words)?;
        launch_chain(stream, "join_segments", if segments > 1 { blocks * LANES } else { 0 }, chain, words)?;
    }
    Ok(target)
}
