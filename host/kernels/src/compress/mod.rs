//! The loops of reduction programs, on f32. Each gives the same bits on any CPU.

mod arithmetic;
mod chain;
mod floats;
mod matrix;
mod noise;
mod packing;
mod quantize;
mod simd;
mod top_k;

pub use arithmetic::{Binary, Fold, Unary};
pub use chain::{Chain, Link, MAX_LINKS, Operand, is_within};
pub use floats::Floats;
pub use matrix::{Factor, Shape, matmul, orthogonalize};
pub use noise::{fill_with_noise, mix};
pub use packing::{Dither, Packing, Rounding};
pub use quantize::GROUP;
pub use top_k::MAX_TOP_K_BLOCK;
