//! Scaling, and checks for overflow.

use crate::DType;
use crate::dispatch::dispatch;
use crate::element::{Element, Number, load, store};
use crate::kernel::Kernel;

/// Multiplies `values` by `factor` in place, and says whether every result is finite.
pub fn scale_and_check(dtype: DType, values: &mut [u8], factor: f64) -> bool {
    dispatch(dtype, Scale { values, factor })
}

/// Whether `values` hold neither an infinity nor a NaN.
pub fn all_finite(dtype: DType, values: &[u8]) -> bool {
    dispatch(dtype, Check(values))
}

const LANES: usize = 32;

struct Check<'a>(&'a [u8]);

impl Kernel for Check<'_> {
    type Output = bool;

    #[inline(always)]
    fn run<E: Element>(self) -> bool {
        let values = self.0.chunks_exact(size_of::<E>()).map(bytemuck::pod_read_unaligned::<E>);
        values.fold(true, |finite, value| finite & value.widen().finite())
    }
}

struct Scale<'a> {
    values: &'a mut [u8],
    factor: f64,
}

impl Kernel for Scale<'_> {
    type Output = bool;

    #[inline(always)]
    fn run<E: Element>(mut self) -> bool {
        let count = self.values.len() / size_of::<E>();
        let whole = count - count % LANES;
        let mut finite = true;
        for at in (0..whole).step_by(LANES) {
            finite &= self.block::<E, LANES>(at);
        }
        for at in whole..count {
            finite &= self.block::<E, 1>(at);
        }
        finite
    }
}

impl Scale<'_> {
    #[inline(always)]
    fn block<E: Element, const N: usize>(&mut self, at: usize) -> bool {
        let mut wide = load::<E, N>(self.values, at);
        for value in &mut wide {
            *value = value.scaled(self.factor);
        }
        let result = E::narrow_all(wide);
        store(self.values, at, &result);
        // Checked after rounding, which can itself overflow a narrow type.
        E::widen_all(result).iter().fold(true, |finite, value| finite & value.finite())
    }
}
