//! Picks the element type and the instruction set at run time.

use std::cell::Cell;

use crate::element::{Brain, Element, Half};
use crate::{DType, with_standard_floats};

/// A loop over elements of any type. `run` must be `#[inline(always)]` to be compiled for each instruction set.
pub trait Kernel {
    type Output;

    fn run<E: Element>(self) -> Self::Output;
}

thread_local! {
    static PORTABLE: Cell<bool> = const { Cell::new(false) };
}

/// Runs `body` with the kernels that a CPU without AVX2 gets, so that they can be tested on one that has it.
pub fn with_portable_kernels<T>(body: impl FnOnce() -> T) -> T {
    let before = PORTABLE.replace(true);
    let output = body();
    PORTABLE.set(before);
    output
}

/// Runs `kernel` on `dtype`, where a complex number counts as two real ones.
pub fn dispatch<K: Kernel>(dtype: DType, kernel: K) -> K::Output {
    with_standard_floats(|| {
        #[cfg(target_arch = "x86_64")]
        let kernel = match if PORTABLE.get() { Err(kernel) } else { crate::f16c::try_run(dtype, kernel) } {
            Ok(output) => return output,
            Err(kernel) => kernel,
        };
        run_as::<K, Half>(dtype, kernel)
    })
}

#[inline(always)]
pub fn run_as<K: Kernel, F16: Element>(dtype: DType, kernel: K) -> K::Output {
    match dtype {
        DType::F16 | DType::Complex32 => kernel.run::<F16>(),
        DType::BF16 => kernel.run::<Brain>(),
        DType::F32 | DType::Complex64 => kernel.run::<f32>(),
        DType::F64 | DType::Complex128 => kernel.run::<f64>(),
        DType::I8 => kernel.run::<i8>(),
        DType::I16 => kernel.run::<i16>(),
        DType::I32 => kernel.run::<i32>(),
        DType::I64 => kernel.run::<i64>(),
        DType::U8 | DType::Bool => kernel.run::<u8>(),
        DType::U16 => kernel.run::<u16>(),
        DType::U32 => kernel.run::<u32>(),
        DType::U64 => kernel.run::<u64>(),
    }
}
