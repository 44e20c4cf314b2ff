//! The AVX2 and F16C build of the kernels.
#![allow(unsafe_code)]

use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph};

use bytemuck::{Pod, Zeroable, cast};

use crate::DType;
use crate::element::{Element, Half};
use crate::kernel::{Kernel, run_as};

/// Runs `kernel` if this CPU has the instructions, and hands it back if not.
pub fn try_run<K: Kernel>(dtype: DType, kernel: K) -> Result<K::Output, K> {
    #[target_feature(enable = "avx2,f16c")]
    fn run<K: Kernel>(dtype: DType, kernel: K) -> K::Output {
        run_as::<K, HardwareHalf>(dtype, kernel)
    }

    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
        // SAFETY: both features were just detected.
        Ok(unsafe { run(dtype, kernel) })
    } else {
        Err(kernel)
    }
}

/// float16 converted by F16C. Private, so that only [`try_run`] can reach its instructions.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
struct HardwareHalf(Half);

impl Element for HardwareHalf {
    type Wide = f32;

    #[inline(always)]
    fn widen(self) -> f32 {
        self.0.widen()
    }

    #[inline(always)]
    fn narrow(wide: f32) -> Self {
        Self(Half::narrow(wide))
    }

    #[inline(always)]
    fn widen_all<const N: usize>(block: [Self; N]) -> [f32; N] {
        let mut wide = [0.0; N];
        for (to, from) in wide.as_chunks_mut::<8>().0.iter_mut().zip(block.as_chunks::<8>().0) {
            // SAFETY: this type is only used once F16C has been detected.
            *to = cast(unsafe { _mm256_cvtph_ps(cast(*from)) });
        }
        for lane in N - N % 8..N {
            wide[lane] = block[lane].widen();
        }
        wide
    }

    #[inline(always)]
    fn narrow_all<const N: usize>(wide: [f32; N]) -> [Self; N] {
        let mut block = [Self::zeroed(); N];
        for (to, from) in block.as_chunks_mut::<8>().0.iter_mut().zip(wide.as_chunks::<8>().0) {
            // SAFETY: this type is only used once F16C has been detected.
            *to = cast(unsafe { _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(*from)) });
        }
        for lane in N - N % 8..N {
            block[lane] = Self::narrow(wide[lane]);
        }
        block
    }
}
