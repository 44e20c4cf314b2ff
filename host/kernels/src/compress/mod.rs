//! The loops of reduction programs, on f32. Each gives the same bits on any CPU.

mod arithmetic;
mod floats;
mod matrix;
mod noise;
mod packing;
mod quantize;
mod simd;
mod top_k;

pub use arithmetic::{Binary, Fold, Unary};
pub use floats::Floats;
pub use matrix::{Factor, Shape, matmul, orthogonalize, transpose};
pub use noise::{fill_with_noise, mix};
pub use packing::{Packing, Rounding};
pub use quantize::GROUP;
pub use top_k::MAX_TOP_K_BLOCK;
