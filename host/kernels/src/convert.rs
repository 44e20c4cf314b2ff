//! Conversion between the float types, by way of f32.

use crate::DType;
use crate::dispatch::dispatch;
use crate::element::{Element, Number, load, store};
use crate::kernel::Kernel;

const LANES: usize = 16;

/// Reads `values.len()` real numbers of `dtype` from the start of `bytes`.
pub fn read_as_f32(dtype: DType, bytes: &[u8], values: &mut [f32]) {
    dispatch(dtype, Read { bytes, values });
}

/// Writes `values` as real numbers of `dtype` to the start of `bytes`, rounding to nearest.
pub fn write_from_f32(dtype: DType, values: &[f32], bytes: &mut [u8]) {
    dispatch(dtype, Write { values, bytes });
}

struct Read<'a> {
    bytes: &'a [u8],
    values: &'a mut [f32],
}

impl Kernel for Read<'_> {
    type Output = ();

    #[inline(always)]
    fn run<E: Element>(self) {
        let (blocks, rest) = self.values.as_chunks_mut::<LANES>();
        for (index, block) in blocks.iter_mut().enumerate() {
            for (value, wide) in block.iter_mut().zip(load::<E, LANES>(self.bytes, index * LANES)) {
                *value = wide.to_f32();
            }
        }
        for (at, value) in (blocks.len() * LANES..).zip(rest) {
            *value = load::<E, 1>(self.bytes, at)[0].to_f32();
        }
    }
}

struct Write<'a> {
    values: &'a [f32],
    bytes: &'a mut [u8],
}

impl Kernel for Write<'_> {
    type Output = ();

    #[inline(always)]
    fn run<E: Element>(self) {
        let (blocks, rest) = self.values.as_chunks::<LANES>();
        for (index, block) in blocks.iter().enumerate() {
            store(self.bytes, index * LANES, &E::narrow_all(block.map(E::Wide::from_f32)));
        }
        for (at, &value) in (blocks.len() * LANES..).zip(rest) {
            store(self.bytes, at, &[E::narrow(E::Wide::from_f32(value))]);
        }
    }
}
