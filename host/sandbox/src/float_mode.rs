//! The processor's floating-point mode.
//!
//! A thread inherits its creator's mode, and `torch.set_flush_denormal(True)` changes that. WebAssembly and Rust both
//! assume the default.

#![allow(unsafe_code)]

/// Makes this thread round to nearest and keep subnormal numbers.
#[cfg(target_arch = "x86_64")]
pub fn reset() {
    const DEFAULT_MXCSR: u32 = 0x1f80;
    // SAFETY: it reads four bytes from a live reference, and sets the mode that compiled code assumes.
    unsafe { std::arch::asm!("ldmxcsr [{}]", in(reg) &DEFAULT_MXCSR, options(nostack, readonly)) };
}

/// Makes this thread round to nearest and keep subnormal numbers.
#[cfg(target_arch = "aarch64")]
pub fn reset() {
    // SAFETY: it touches no memory, and sets the mode that compiled code assumes.
    unsafe { std::arch::asm!("msr fpcr, xzr", options(nomem, nostack)) };
}

/// PyTorch changes the mode on no other processor.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
pub fn reset() {}
