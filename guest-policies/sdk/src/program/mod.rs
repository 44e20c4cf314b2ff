//! Programs: ordinary code on symbolic values, recorded as a list of operations for the host to check and run.
//!
//! Nothing here calls the host, so a program can be built and inspected in a plain `cargo test`.

mod operators;
mod packed;
mod step;
mod value;

use std::fmt;

pub use packed::{Fold, Gathered, Packed, Rounding};
pub use step::{Start, Step, Summable};
pub use value::Value;

/// The dimensions of a matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Shape {
    pub rows: u64,
    pub columns: u64,
}

impl Shape {
    const SCALAR: Self = Self::new(1, 1);

    /// A matrix of `rows` × `columns`.
    pub const fn new(rows: u64, columns: u64) -> Self {
        Self { rows, columns }
    }

    /// The number of values.
    pub fn size(self) -> u64 {
        self.rows.saturating_mul(self.columns)
    }
}

/// One operation as the host is told it. The manual lists the names, and what `numbers` and `label` mean for each.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Operation {
    pub name: String,
    /// The places of earlier operations in the program.
    pub inputs: Vec<u32>,
    pub numbers: Vec<f64>,
    pub label: String,
}

/// What was recorded for one parameter. It prints as one line an operation. Only the host judges whether it is valid.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Program {
    /// In the order in which they were written.
    pub operations: Vec<Operation>,
    /// The shape of each operation's value; for `store`, `report` and `result`, that of the value which they take.
    pub shapes: Vec<Shape>,
}

impl Program {
    /// Records what `write` does for a gradient of these `dimensions`, with the value that it returns as the result.
    ///
    /// There is no program if it returns `None`, or if the gradient is empty.
    pub fn record(dimensions: &[u64], write: impl FnOnce(&Step) -> Option<Value<'_>>) -> Option<Self> {
        if dimensions.contains(&0) {
            return None;
        }
        let step = Step::new(dimensions);
        write(&step)?.apply("result", &[]);
        Some(step.into_program())
    }
}

impl fmt::Display for Program {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        for (place, (operation, shape)) in self.operations.iter().zip(&self.shapes).enumerate() {
            write!(out, "%{place} = {}", operation.name)?;
            operation.inputs.iter().try_for_each(|input| write!(out, " %{input}"))?;
            operation.numbers.iter().try_for_each(|number| write!(out, " {number}"))?;
            if !operation.label.is_empty() {
                write!(out, " {}", operation.label)?;
            }
            writeln!(out, " [{} x {}]", shape.rows, shape.columns)?;
        }
        Ok(())
    }
}
