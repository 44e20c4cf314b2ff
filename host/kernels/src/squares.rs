//! The sum of squares of gradients, which also tells whether all of them are finite.

use crate::dispatch::dispatch;
use crate::element::{Element, Number, load, store};
use crate::kernel::Kernel;
use crate::{DType, all_finite};

const LANES: usize = 32;
/// A lane sums this many squares in f32.
const RUN: usize = 1024;
/// A smaller value counts as zero. Its square would be subnormal, which many processors are very slow at.
const LEAST: f32 = 1.1e-19;

/// The sum of the squares of `values`, taken as f32. It is NaN if and only if one of them is infinite or NaN.
pub fn sum_of_squares(dtype: DType, values: &[u8]) -> f64 {
    settled(dtype, values, dispatch(dtype, Squares { values, copy: None }))
}

/// Copies `source` and returns its [`sum_of_squares`]. The copy waits for memory, so the sum adds no time to it.
pub fn copy_and_measure(dtype: DType, source: &[u8], target: &mut [u8]) -> f64 {
    assert_eq!(source.len(), target.len());
    settled(dtype, source, dispatch(dtype, Squares { values: source, copy: Some(target) }))
}

/// Finite values may have squares that are not.
fn settled(dtype: DType, values: &[u8], sum: f64) -> f64 {
    match sum {
        sum if sum.is_finite() => sum,
        _ if all_finite(dtype, values) => f64::INFINITY,
        _ => f64::NAN,
    }
}

#[inline(always)]
fn square(value: f32) -> f32 {
    let kept = if value.abs() < LEAST { 0.0 } else { value };
    kept * kept
}

struct Squares<'a> {
    values: &'a [u8],
    copy: Option<&'a mut [u8]>,
}

impl Kernel for Squares<'_> {
    type Output = f64;

    #[inline(always)]
    fn run<E: Element>(mut self) -> f64 {
        let (block_bytes, mut total) = (LANES * size_of::<E>(), 0.0);
        let (whole, rest) = self.values.split_at(self.values.len() / block_bytes * block_bytes);
        for (number, run) in whole.chunks(RUN * block_bytes).enumerate() {
            let (blocks, mut sums) = (run.chunks_exact(block_bytes), [0.0_f32; LANES]);
            if let Some(copy) = &mut self.copy {
                for (block, place) in blocks.zip(copy[number * RUN * block_bytes..].chunks_exact_mut(block_bytes)) {
                    let values: [E; LANES] = bytemuck::pod_read_unaligned(block);
                    store(place, 0, &values);
                    add_squares(&mut sums, E::widen_all(values));
                }
            } else {
                for block in blocks {
                    add_squares(&mut sums, load::<E, LANES>(block, 0));
                }
            }
            total += sums.iter().map(|&sum| f64::from(sum)).sum::<f64>();
        }
        if let Some(copy) = self.copy {
            copy[whole.len()..].copy_from_slice(rest);
        }
        for value in rest.chunks_exact(size_of::<E>()) {
            total += f64::from(square(load::<E, 1>(value, 0)[0].to_f32()));
        }
        total
    }
}

#[inline(always)]
fn add_squares(sums: &mut [f32; LANES], values: [impl Number; LANES]) {
    for lane in 0..LANES {
        sums[lane] += square(values[lane].to_f32());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::write_from_f32;

    #[test]
    fn every_value_counts_and_only_one_that_is_not_finite_gives_nan() {
        for dtype in [DType::F16, DType::BF16, DType::F32, DType::F64] {
            let of = |values: &[f32]| {
                let mut bytes = vec![0; values.len() * dtype.size()];
                write_from_f32(dtype, values, &mut bytes);
                let (sum, mut copy) = (sum_of_squares(dtype, &bytes), vec![1; bytes.len()]);
                assert_eq!(copy_and_measure(dtype, &bytes, &mut copy).to_bits(), sum.to_bits());
                assert_eq!(copy, bytes);
                sum
            };
            for len in [1, LANES, RUN * LANES + LANES + 5] {
                let mut values = vec![-2.0; len];
                assert_eq!(of(&values), 4.0 * len as f64);
                for (at, spoilt) in [(0, f32::NAN), (len / 2, f32::NEG_INFINITY), (len - 1, f32::INFINITY)] {
                    values[at] = spoilt;
                    assert!(of(&values).is_nan(), "{dtype}, value {at} of {len}");
                    values[at] = 0.0;
                }
            }
        }
        assert_eq!(sum_of_squares(DType::F32, bytemuck::cast_slice(&[f32::MAX; 40])), f64::INFINITY);
        assert_eq!(sum_of_squares(DType::F64, bytemuck::cast_slice(&[f64::MAX; 40])), f64::INFINITY);
    }
}
