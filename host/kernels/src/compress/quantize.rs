//! A block of values as a scale in bfloat16, and then a small whole number for each value.
//!
//! The numbers of a group are split into planes of 4, 2 and 1 bits, so that every width packs with whole vectors.

use super::arithmetic::fold;
use super::noise::uniform;

/// Blocks are a multiple of this many values.
pub const GROUP: usize = 64;
const SCALE_BYTES: usize = 2;
const NAN: u32 = 0x7fc0_0000;
/// Adding this rounds a small number to the nearest whole one, and leaves that in the low bits.
const ROUNDER: f32 = 12_582_912.0;

pub fn block_bytes(bits: usize, len: usize) -> usize {
    SCALE_BYTES + len.div_ceil(GROUP) * GROUP / 8 * bits
}

/// The numbers run from minus this to this, and are stored with it added. One bit stands for -1 or 1.
const fn greatest(bits: usize) -> i32 {
    if bits == 1 { 1 } else { (1 << (bits - 1)) - 1 }
}

/// `dither` has the seed, and the position of the block's first value.
#[inline(always)]
pub fn pack_block<const BITS: usize>(values: &[f32], dither: Option<(u64, usize)>, out: &mut [u8]) {
    let limit = greatest(BITS) as f32;
    let (scale, rounding) = if BITS == 1 {
        let total = fold(values, 0.0, |total, value| total + f64::from(value.abs()), |a, b| a + b);
        ((total / values.len() as f64) as f32, 0x8000)
    } else {
        // As integers, magnitudes keep their order, and a NaN is the greatest. Rounding up keeps all values in range.
        let largest = values.iter().fold(0, |largest, value| largest.max(value.abs().to_bits()));
        (f32::from_bits(largest) / limit, 0xffff)
    };
    let upper = (scale.abs().to_bits().min(NAN) + rounding) >> 16;
    let scale = f32::from_bits(upper << 16);
    let inverse = if scale.is_normal() { scale.recip() } else { 0.0 };
    let (head, body) = out.split_at_mut(SCALE_BYTES);
    head.copy_from_slice(&(upper as u16).to_le_bytes());

    let (groups, rest) = values.as_chunks::<GROUP>();
    let mut outs = body.chunks_exact_mut(GROUP / 8 * BITS);
    for (number, (group, out)) in groups.iter().zip(&mut outs).enumerate() {
        pack_group::<BITS>(group, inverse, dither.map(|(seed, first)| (seed, first + number * GROUP)), out);
    }
    if let Some(out) = outs.next() {
        let mut padded = [0.0; GROUP];
        padded[..rest.len()].copy_from_slice(rest);
        pack_group::<BITS>(&padded, inverse, dither.map(|(seed, first)| (seed, first + groups.len() * GROUP)), out);
    }
}

#[inline(always)]
fn pack_group<const BITS: usize>(values: &[f32; GROUP], inverse: f32, dither: Option<(u64, usize)>, out: &mut [u8]) {
    let (mut codes, limit) = ([0_u8; GROUP], greatest(BITS));
    let code = |scaled: f32| match BITS {
        1 => u8::from(scaled >= 0.0),
        _ => (((scaled + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32).clamp(-limit, limit) + limit) as u8,
    };
    match dither {
        None => {
            for at in 0..GROUP {
                codes[at] = code(values[at] * inverse);
            }
        }
        Some((seed, first)) => {
            let step = if BITS == 1 { 2.0 } else { 1.0 };
            for at in 0..GROUP {
                codes[at] = code(values[at] * inverse + step * uniform(seed, (first + at) as u32));
            }
        }
    }
    if BITS == 8 {
        return out.copy_from_slice(&codes);
    }
    write_plane::<BITS, 4>(&codes, out);
    write_plane::<BITS, 2>(&codes, out);
    write_plane::<BITS, 1>(&codes, out);
}

/// The plane of `WIDTH` bits holds those above the narrower planes', and its bytes follow theirs.
#[inline(always)]
fn write_plane<const BITS: usize, const WIDTH: usize>(codes: &[u8; GROUP], out: &mut [u8]) {
    if BITS & WIDTH != 0 {
        let (shift, len) = (BITS % WIDTH, GROUP / 8 * WIDTH);
        let out = &mut out[GROUP / 8 * shift..][..len];
        for at in 0..len {
            let mut byte = 0;
            for part in 0..8 / WIDTH {
                byte |= ((codes[part * len + at] >> shift) & ((1 << WIDTH) - 1)) << (part * WIDTH);
            }
            out[at] = byte;
        }
    }
}

#[inline(always)]
fn read_plane<const BITS: usize, const WIDTH: usize>(bytes: &[u8], codes: &mut [u8; GROUP]) {
    if BITS & WIDTH != 0 {
        let (shift, len) = (BITS % WIDTH, GROUP / 8 * WIDTH);
        let bytes = &bytes[GROUP / 8 * shift..][..len];
        for part in 0..8 / WIDTH {
            for at in 0..len {
                codes[part * len + at] |= ((bytes[at] >> (part * WIDTH)) & ((1 << WIDTH) - 1)) << shift;
            }
        }
    }
}

#[inline(always)]
pub fn unpack_block<const BITS: usize>(bytes: &[u8], out: &mut [f32]) {
    let scale = f32::from_bits(u32::from(u16::from_le_bytes([bytes[0], bytes[1]])) << 16);
    let (groups, rest) = out.as_chunks_mut::<GROUP>();
    let mut packed = bytes[SCALE_BYTES..].chunks_exact(GROUP / 8 * BITS);
    for (group, bytes) in groups.iter_mut().zip(&mut packed) {
        unpack_group::<BITS>(bytes, scale, group);
    }
    if let Some(bytes) = packed.next() {
        let mut padded = [0.0; GROUP];
        unpack_group::<BITS>(bytes, scale, &mut padded);
        rest.copy_from_slice(&padded[..rest.len()]);
    }
}

#[inline(always)]
fn unpack_group<const BITS: usize>(bytes: &[u8], scale: f32, out: &mut [f32; GROUP]) {
    let mut codes = [0_u8; GROUP];
    if BITS == 8 {
        codes.copy_from_slice(bytes);
    } else {
        read_plane::<BITS, 4>(bytes, &mut codes);
        read_plane::<BITS, 2>(bytes, &mut codes);
        read_plane::<BITS, 1>(bytes, &mut codes);
    }
    for at in 0..GROUP {
        let code = i32::from(codes[at]) * if BITS == 1 { 2 } else { 1 };
        out[at] = (code - greatest(BITS)) as f32 * scale;
    }
}
