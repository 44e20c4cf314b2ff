//! A loop that is compiled for every element type.

use crate::DType;
use crate::element::{Brain, Element};

/// A loop over elements of any type. `run` must be `#[inline(always)]` to be compiled for each instruction set.
pub trait Kernel {
    type Output;

    fn run<E: Element>(self) -> Self::Output;
}

/// Runs `kernel` on `dtype`, with `F16` as the type of float16.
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
