//! Asks for memory ahead of its use, where the processor cannot guess the order.
#![allow(unsafe_code)]

const CACHE_LINE: usize = 64;
/// Beyond this the processor sees that the access is sequential.
const MOST_LINES: usize = 8;

#[inline(always)]
pub fn prefetch(bytes: &[u8]) {
    for line in bytes.chunks(CACHE_LINE).take(MOST_LINES) {
        // SAFETY: SSE is part of x86-64, and a prefetch has no effect but on speed.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(line.as_ptr().cast());
        }
        #[cfg(not(target_arch = "x86_64"))]
        std::hint::black_box(line[0]);
    }
}
