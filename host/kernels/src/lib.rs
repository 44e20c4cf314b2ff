//! Vectorised arithmetic on dense and sparse gradients.
//!
//! One formula holds throughout: widen f16 and bf16 to f32, combine the inputs in order, divide, round once. A result
//! therefore depends on neither an element's offset nor the instruction set, NaN payloads aside.

mod buffer;
pub mod compress;
mod convert;
mod dispatch;
mod dtype;
mod element;
#[cfg(target_arch = "x86_64")]
mod f16c;
mod float_mode;
mod kernel;
mod prefetch;
mod reduce;
mod scale;
mod sketch;
mod sparse;
mod squares;
mod threads;

pub use buffer::Buffer;
pub use convert::{read_as_f32, write_from_f32};
pub use dispatch::with_portable_kernels;
pub use dtype::DType;
pub use float_mode::with_standard_floats;
pub use reduce::{Op, Operand, Reduction, Unsupported};
pub use scale::{all_finite, scale_and_check};
pub use sketch::{Sketch, sketch};
pub use sparse::{Coo, RowFormat, Rows, RowsRef, Sorted, SparseError, Table, checked_row_bytes};
pub use squares::sum_of_squares;
pub use threads::copy_and_measure_on;
