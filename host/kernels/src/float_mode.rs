//! Shields arithmetic from the thread's floating-point mode, which `torch.set_flush_denormal` changes.
#![allow(unsafe_code)]

/// Runs `body` rounding to nearest and keeping subnormals, then restores the thread's own mode.
pub fn with_standard_floats<T>(body: impl FnOnce() -> T) -> T {
    struct Restore(control::Word);
    impl Drop for Restore {
        fn drop(&mut self) {
            control::write(self.0);
        }
    }
    // Not inlined, so that the compiler cannot move the body's arithmetic across the change of mode.
    #[inline(never)]
    fn call<T>(body: impl FnOnce() -> T) -> T {
        body()
    }

    let mode = control::read();
    let _restore = (mode & control::MODE_BITS != 0).then(|| {
        control::write(mode & !control::MODE_BITS);
        Restore(mode)
    });
    call(body)
}

#[cfg(target_arch = "x86_64")]
mod control {
    use std::arch::asm;

    pub type Word = u32;
    /// Flush to zero, the rounding direction, and denormals are zero.
    pub const MODE_BITS: Word = 0xe040;

    pub fn read() -> Word {
        let mut word = 0;
        // SAFETY: stores MXCSR into a local.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut word, options(nostack)) };
        word
    }

    pub fn write(word: Word) {
        // SAFETY: loads either the mode that Rust assumes or the one that the thread came with.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const word, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod control {
    use std::arch::asm;

    pub type Word = u64;
    /// Flush to zero, the rounding direction, and flush to zero for half precision.
    pub const MODE_BITS: Word = 0x01c8_0000;

    pub fn read() -> Word {
        let word;
        // SAFETY: only reads FPCR.
        unsafe { asm!("mrs {}, fpcr", out(reg) word, options(nostack)) };
        word
    }

    pub fn write(word: Word) {
        // SAFETY: loads either the mode that Rust assumes or the one that the thread came with.
        unsafe { asm!("msr fpcr, {}", in(reg) word, options(nostack)) };
    }
}

/// PyTorch changes the mode on no other architecture.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod control {
    pub type Word = u32;
    pub const MODE_BITS: Word = 0;

    pub fn read() -> Word {
        0
    }

    pub fn write(_: Word) {}
}

#[cfg(all(test, any(target_arch = "x86_64", target_arch = "aarch64")))]
mod tests {
    use std::hint::black_box;

    use super::{control, with_standard_floats};

    #[test]
    fn subnormals_survive_a_flushing_thread_whose_mode_is_kept() {
        let halved = || black_box(black_box(f32::MIN_POSITIVE) / 2.0).to_bits();
        let standard = control::read();
        control::write(standard | control::MODE_BITS);
        let (inside, after) = (with_standard_floats(halved), halved());
        control::write(standard);
        assert_eq!((inside, after), (0x0040_0000, 0));
    }
}
