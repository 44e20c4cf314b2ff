//! Compiles a loop for wider vectors as well. Rust fuses and reorders no float operations, so the results are the same.
#![allow(unsafe_code)]

use crate::with_standard_floats;

/// `body`, and all that it calls, must be `#[inline(always)]`.
#[inline(always)]
pub fn vectorised<T>(body: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if std::arch::is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
        // SAFETY: the CPU has AVX2.
        return with_standard_floats(|| unsafe { with_avx2(body) });
    }
    with_standard_floats(body)
}

/// The same with AVX-512, for a loop that arithmetic limits and not memory.
#[inline(always)]
pub fn vectorised_widest<T>(body: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if std::arch::is_x86_feature_detected!("avx512f") {
        #[target_feature(enable = "avx512f")]
        fn with_avx512<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
        // SAFETY: the CPU has AVX-512.
        return with_standard_floats(|| unsafe { with_avx512(body) });
    }
    vectorised(body)
}
