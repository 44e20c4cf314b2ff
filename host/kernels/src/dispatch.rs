//! Picks the element type and the instruction set at run time.

use std::cell::Cell;

use crate::element::Half;
use crate::kernel::{Kernel, run_as};
use crate::{DType, with_standard_floats};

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
