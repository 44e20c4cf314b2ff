//! The types of a gradient's elements.

use bucketline_kernels::DType;
use half::{bf16, f16};

/// `f32`, `f64`, and [`f16`](struct@f16) and [`bf16`] from version 2 of the `half` crate. No other type can implement it.
pub trait Element: sealed::Sealed {}

mod sealed {
    pub trait Sealed: bytemuck::Pod + Send + Sync {
        const KIND: Kind;
    }

    /// Keeps the internal type from code that is generic over an element.
    pub struct Kind(pub(super) super::DType);
}

macro_rules! elements {
    ($($element:ty: $dtype:ident),*) => {$(
        impl Element for $element {}

        impl sealed::Sealed for $element {
            const KIND: sealed::Kind = sealed::Kind(DType::$dtype);
        }
    )*};
}

elements!(f32: F32, f64: F64, f16: F16, bf16: BF16);

pub const fn dtype_of<T: Element>() -> DType {
    T::KIND.0
}
