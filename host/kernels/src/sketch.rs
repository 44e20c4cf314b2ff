//! Two numbers by which ranks can compare many values without sending them.

use crate::DType;
use crate::dispatch::dispatch;
use crate::element::{Element, Number, load};
use crate::kernel::Kernel;

const LANES: usize = 32;
/// A lane sums this many values in f32, which rounds little more than the values themselves do.
const RUN: usize = 64;
/// An irrational share of 2^32, so that its multiples do not repeat.
const STRIDE: u32 = 0x9e37_79b1;

/// What some values come to. Equal values give equal bits.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sketch {
    /// Their sum, each with a factor of its own between 0.5 and 1 in size. Two such sums differ by about the Euclidean
    /// distance between their values.
    pub sum: f64,
    /// The sum of their squares.
    pub squares: f64,
}

/// The sketch of `values`, taken as f32.
pub fn sketch(dtype: DType, values: &[u8]) -> Sketch {
    dispatch(dtype, Sketching(values))
}

#[inline(always)]
fn factor(bits: u32) -> f32 {
    f32::from_bits((bits & 0x807f_ffff) | 0x3f00_0000)
}

struct Sketching<'a>(&'a [u8]);

impl Kernel for Sketching<'_> {
    type Output = Sketch;

    #[inline(always)]
    fn run<E: Element>(self) -> Sketch {
        let count = self.0.len() / size_of::<E>();
        let (whole, mut total) = (count - count % LANES, Sketch::default());
        let mut bits: [u32; LANES] = std::array::from_fn(|lane| STRIDE.wrapping_mul(lane as u32));
        for start in (0..whole).step_by(RUN * LANES) {
            let (mut sums, mut squares) = ([0.0_f32; LANES], [0.0_f32; LANES]);
            for at in (start..whole.min(start + RUN * LANES)).step_by(LANES) {
                let values = load::<E, LANES>(self.0, at);
                for lane in 0..LANES {
                    let value = values[lane].to_f32();
                    sums[lane] += value * factor(bits[lane]);
                    squares[lane] += value * value;
                    bits[lane] = bits[lane].wrapping_add(STRIDE.wrapping_mul(LANES as u32));
                }
            }
            total.sum += sums.iter().map(|&sum| f64::from(sum)).sum::<f64>();
            total.squares += squares.iter().map(|&sum| f64::from(sum)).sum::<f64>();
        }
        for (at, bits) in (whole..count).zip(bits) {
            let value = f64::from(load::<E, 1>(self.0, at)[0].to_f32());
            total.sum += value * f64::from(factor(bits));
            total.squares += value * value;
        }
        total
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::with_portable_kernels;

    #[test]
    fn every_value_counts_and_the_instruction_set_does_not() {
        let values: Vec<f32> = (0..2 * RUN * LANES + 45).map(|at| (at as f32).sin()).collect();
        let of = |values: &[f32]| sketch(DType::F32, bytemuck::cast_slice(values));
        assert_eq!(of(&values), with_portable_kernels(|| of(&values)));
        assert!((of(&values).squares / values.len() as f64 - 0.5).abs() < 1e-3);
        for at in 0..values.len() {
            let mut changed = values.clone();
            changed[at] += 0.01;
            assert!((0.0049..0.0101).contains(&(of(&changed).sum - of(&values).sum).abs()), "value {at}");
        }
    }
}
