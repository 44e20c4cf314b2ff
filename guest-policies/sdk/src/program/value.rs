//! What a program can do with a matrix.

use super::{Packed, Rounding, Shape, Step};

/// A matrix of f32 that exists only when the host runs the program.
///
/// `+`, `-`, `*` and `/` work element by element, with another value or a number, and repeat a dimension of 1.
/// A *block* is a run of so many values, counted row by row. The last block may be shorter.
#[derive(Clone, Copy)]
pub struct Value<'step> {
    pub(super) step: &'step Step,
    pub(super) place: u32,
    pub(super) shape: Shape,
}

impl<'step> Value<'step> {
    /// An operation on this value alone that keeps its shape.
    pub(super) fn apply(self, name: &str, numbers: &[f64]) -> Self {
        self.step.push(name, &[self], numbers, "", self.shape)
    }

    pub(super) fn element_wise(self, name: &str, other: Self) -> Self {
        let shape = Shape::new(self.shape.rows.max(other.shape.rows), self.shape.columns.max(other.shape.columns));
        self.step.push(name, &[self, other], &[], "", shape)
    }

    fn by_block(self, name: &str, block: u64) -> Self {
        // The host refuses a block of 0, and names the operation.
        let blocks = self.shape.size().div_ceil(block.max(1));
        self.step.push(name, &[self], &[block as f64], "", Shape::new(1, blocks))
    }

    /// Its dimensions.
    pub fn shape(self) -> Shape {
        self.shape
    }

    /// The greater of the two, element by element.
    pub fn maximum(self, other: Self) -> Self {
        self.element_wise("maximum", other)
    }

    /// The lesser of the two, element by element.
    pub fn minimum(self, other: Self) -> Self {
        self.element_wise("minimum", other)
    }

    /// Each element's magnitude.
    pub fn abs(self) -> Self {
        self.apply("abs", &[])
    }

    /// -1, 0 or 1 for each element.
    pub fn sign(self) -> Self {
        self.apply("sign", &[])
    }

    /// Each element's square root.
    pub fn sqrt(self) -> Self {
        self.apply("sqrt", &[])
    }

    /// The sum of its elements, as a 1 × 1 matrix.
    pub fn sum(self) -> Self {
        self.step.push("sum", &[self], &[], "", Shape::SCALAR)
    }

    /// Its greatest element, as a 1 × 1 matrix.
    pub fn max(self) -> Self {
        self.step.push("max", &[self], &[], "", Shape::SCALAR)
    }

    /// A row with the sum of each block.
    pub fn block_sum(self, block: u64) -> Self {
        self.by_block("sum", block)
    }

    /// A row with the greatest element of each block.
    pub fn block_max(self, block: u64) -> Self {
        self.by_block("max", block)
    }

    /// Turns one value for each block into a matrix shaped as `like`, by repeating each through its block.
    pub fn spread(self, block: u64, like: Self) -> Self {
        self.step.push("spread", &[self, like], &[block as f64], "", like.shape)
    }

    /// The same values, row by row, in another shape.
    pub fn reshape(self, shape: Shape) -> Self {
        self.step.push("reshape", &[self], &[shape.rows as f64, shape.columns as f64], "", shape)
    }

    /// Its rows as columns.
    pub fn transpose(self) -> Self {
        self.step.push("transpose", &[self], &[], "", Shape::new(self.shape.columns, self.shape.rows))
    }

    /// The matrix product. One of its three dimensions must be at most 256.
    pub fn matmul(self, other: Self) -> Self {
        self.step.push("matmul", &[self, other], &[], "", Shape::new(self.shape.rows, other.shape.columns))
    }

    /// Orthonormal columns with the span of its own, which are at most 256. One that adds nothing gets a new direction.
    pub fn orthogonalize(self) -> Self {
        self.apply("orthogonalize", &[])
    }

    /// Packs it as `bfloat16`, `float16` or `float32`.
    pub fn cast(self, element_type: &str) -> Packed<'step> {
        Packed(self.step.push("cast", &[self], &[], element_type, self.shape))
    }

    /// Packs it with 1 to 8 `bits` a value, and a scale for each `block`, which is a multiple of 64.
    pub fn quantize(self, bits: u32, block: u64, rounding: Rounding) -> Packed<'step> {
        Packed(self.apply("quantize", &[bits.into(), block as f64, f64::from(rounding == Rounding::Stochastic)]))
    }

    /// Packs the `k` values of greatest magnitude in each `block`, which is at most 65,536.
    pub fn top_k(self, k: u64, block: u64) -> Packed<'step> {
        Packed(self.apply("top-k", &[k as f64, block as f64]))
    }

    /// Gives this state, which must come straight from the [`Step`], its value for the next step.
    pub fn store(self, new: Self) {
        self.step.push("store", &[self, new], &[], "", new.shape);
    }
}
