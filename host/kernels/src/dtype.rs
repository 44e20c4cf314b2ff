//! Element types.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! dtypes {
    ($($variant:ident $name:literal $bytes:literal,)*) => {
        /// The type of a tensor's elements. It is shown and serialised under PyTorch's name for it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum DType {
            $(#[doc = concat!("`", $name, "`")] #[serde(rename = $name)] $variant,)*
        }

        impl DType {
            /// Every type, indexed by its discriminant.
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// PyTorch's name, without the `torch.` prefix.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// The bytes in one element.
            pub fn size(self) -> usize {
                match self { $(Self::$variant => $bytes,)* }
            }
        }
    };
}

dtypes! {
    F16 "float16" 2,
    BF16 "bfloat16" 2,
    F32 "float32" 4,
    F64 "float64" 8,
    Complex32 "complex32" 4,
    Complex64 "complex64" 8,
    Complex128 "complex128" 16,
    I8 "int8" 1,
    I16 "int16" 2,
    I32 "int32" 4,
    I64 "int64" 8,
    U8 "uint8" 1,
    U16 "uint16" 2,
    U32 "uint32" 4,
    U64 "uint64" 8,
    Bool "bool" 1,
}

impl DType {
    /// The type of a complex number's two parts; any other type is its own.
    pub fn real(self) -> Self {
        match self {
            Self::Complex32 => Self::F16,
            Self::Complex64 => Self::F32,
            Self::Complex128 => Self::F64,
            other => other,
        }
    }

    /// The type in which sums of this type are formed.
    pub fn accumulator(self) -> Self {
        match self {
            Self::F16 | Self::BF16 => Self::F32,
            Self::Complex32 => Self::Complex64,
            other => other,
        }
    }

    /// Whether this is a floating-point type, real or complex.
    pub fn is_float(self) -> bool {
        matches!(self.real(), Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}
