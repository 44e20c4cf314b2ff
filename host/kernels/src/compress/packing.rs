//! The forms in which values travel. Each is a run of blocks that are packed on their own.

use super::simd::vectorised;
use super::{quantize, top_k};
use crate::{DType, read_as_f32, write_from_f32};

/// How a value between two levels is packed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    /// As the nearer.
    Nearest,
    /// As either, so that it is right on average.
    Stochastic,
}

/// What stochastic rounding draws its noise from.
#[derive(Clone, Copy, Debug, Default)]
pub struct Dither {
    /// The seed.
    pub seed: u64,
    /// The position of the first value among all that the seed is for.
    pub first: usize,
}

/// A form of f32 values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Packing {
    /// As that float type.
    Cast(DType),
    /// `bits` is from 1 to 8, and `block` a multiple of [`GROUP`](super::GROUP).
    Quantize { bits: usize, block: usize, rounding: Rounding },
    /// `k` is from 1 to `block`, which is at most [`MAX_TOP_K_BLOCK`](super::MAX_TOP_K_BLOCK).
    TopK { k: usize, block: usize },
}

/// Runs `$body` with `$bits` as the constant `BITS`.
macro_rules! with_bits {
    ($bits:expr, $body:expr) => { with_bits!($bits, $body, 1 2 3 4 5 6 7) };
    ($bits:expr, $body:expr, $($width:literal)*) => {
        match $bits {
            $($width => { const BITS: usize = $width; vectorised(#[inline(always)] || $body) })*
            _ => { const BITS: usize = 8; vectorised(#[inline(always)] || $body) }
        }
    };
}

impl Packing {
    /// The values as they are.
    pub const F32: Self = Self::Cast(DType::F32);

    /// The number of values in a whole block.
    pub fn block(self) -> usize {
        match self {
            Self::Cast(_) => quantize::GROUP,
            Self::Quantize { block, .. } | Self::TopK { block, .. } => block,
        }
    }

    /// What `len` values take, from the start of a block.
    pub fn bytes(self, len: usize) -> usize {
        let of_block = |len: usize| match self {
            _ if len == 0 => 0,
            Self::Cast(dtype) => len * dtype.size(),
            Self::Quantize { bits, .. } => quantize::block_bytes(bits, len),
            Self::TopK { k, block } => (k * len).div_ceil(block) * top_k::ENTRY_BYTES,
        };
        len / self.block() * of_block(self.block()) + of_block(len % self.block())
    }

    /// `values` start a block. `out` has their [`bytes`](Self::bytes).
    pub fn pack(self, values: &[f32], Dither { seed, first }: Dither, out: &mut [u8]) {
        let (block, block_bytes) = (self.block(), self.bytes(self.block()));
        match self {
            Self::Cast(dtype) => write_from_f32(dtype, values, out),
            Self::Quantize { bits, rounding, .. } => with_bits!(bits, {
                for (number, (values, out)) in values.chunks(block).zip(out.chunks_mut(block_bytes)).enumerate() {
                    let dither = (rounding == Rounding::Stochastic).then_some((seed, first + number * block));
                    quantize::pack_block::<BITS>(values, dither, out);
                }
            }),
            Self::TopK { .. } => {
                let (blocks, magnitudes) = (values.chunks(block).zip(out.chunks_mut(block_bytes)), &mut Vec::new());
                blocks.for_each(|(values, out)| top_k::pack_block(values, magnitudes, out));
            }
        }
    }

    /// `packed` has the [`bytes`](Self::bytes) of `out`, with any contents.
    pub fn unpack(self, packed: &[u8], out: &mut [f32]) {
        let (block, block_bytes) = (self.block(), self.bytes(self.block()));
        match self {
            Self::Cast(dtype) => read_as_f32(dtype, packed, out),
            Self::Quantize { bits, .. } => with_bits!(bits, {
                for (packed, out) in packed.chunks(block_bytes).zip(out.chunks_mut(block)) {
                    quantize::unpack_block::<BITS>(packed, out);
                }
            }),
            Self::TopK { .. } => {
                packed
                    .chunks(block_bytes)
                    .zip(out.chunks_mut(block))
                    .for_each(|(packed, out)| top_k::unpack_block(packed, out));
            }
        }
    }
}
