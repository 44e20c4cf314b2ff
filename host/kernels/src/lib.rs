//! Vectorised arithmetic on dense and sparse gradients.

mod dtype;

pub use dtype::DType;
