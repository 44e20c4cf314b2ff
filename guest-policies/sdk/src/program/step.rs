//! A program's inputs and exchanges.

use std::cell::RefCell;

use super::{Gathered, Operation, Packed, Program, Shape, Value};

/// One parameter's part in a training step, as a program sees it.
pub struct Step {
    shape: Shape,
    program: RefCell<Program>,
}

/// What a shared state holds before anything is stored in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Start {
    Zeros,
    Noise,
}

impl Step {
    pub(super) fn new(dimensions: &[u64]) -> Self {
        let shape = match dimensions {
            [rows, rest @ ..] if !rest.is_empty() => Shape::new(*rows, rest.iter().product()),
            _ => Shape::new(1, dimensions.iter().product()),
        };
        let step = Self { shape, program: RefCell::default() };
        step.push("gradient", &[], &[shape.rows as f64], "", shape);
        step
    }

    pub(super) fn into_program(self) -> Program {
        self.program.into_inner()
    }

    pub(super) fn push(&self, name: &str, inputs: &[Value], numbers: &[f64], label: &str, shape: Shape) -> Value<'_> {
        assert!(inputs.iter().all(|input| std::ptr::eq(input.step, self)), "`{name}` got another program's value");
        let inputs = inputs.iter().map(|input| input.place).collect();
        let mut program = self.program.borrow_mut();
        let place = program.operations.len() as u32;
        program.operations.push(Operation { name: name.into(), inputs, numbers: numbers.into(), label: label.into() });
        program.shapes.push(shape);
        Value { step: self, place, shape }
    }

    /// This rank's gradient, without its loss scale. The parameter's first dimension gives the rows, and the others
    /// the columns. A vector is one row.
    pub fn gradient(&self) -> Value<'_> {
        Value { step: self, place: 0, shape: self.shape }
    }

    /// Has every rank run the program on its own gradient. Otherwise the ranks of each of several hosts first take
    /// their mean, and the program runs between the hosts.
    pub fn between_ranks(&self) {
        self.push("between-ranks", &[], &[], "", Shape::SCALAR);
    }

    /// A 1 × 1 matrix. The operators also take plain numbers.
    pub fn constant(&self, value: f64) -> Value<'_> {
        self.push("constant", &[], &[value], "", Shape::SCALAR)
    }

    /// The number of ranks, or hosts, that the program runs between in this step, as a 1 × 1 matrix.
    pub fn ranks(&self) -> Value<'_> {
        self.push("ranks", &[], &[], "", Shape::SCALAR)
    }

    /// Values with mean 0 and variance 1, which are new in each step and the same on all ranks.
    pub fn noise(&self, shape: Shape) -> Value<'_> {
        self.push("noise", &[], &[shape.rows as f64, shape.columns as f64], "", shape)
    }

    /// What this rank last [stored](Value::store) under `name`, or zeros.
    pub fn state(&self, name: &str, shape: Shape) -> Value<'_> {
        self.push("state", &[], &[shape.rows as f64, shape.columns as f64], name, shape)
    }

    /// The state, shaped like the gradient, that holds gradient which has not been delivered. Ask for it once.
    pub fn residual(&self) -> Value<'_> {
        self.push("residual", &[], &[self.shape.rows as f64], "residual", self.shape)
    }

    /// A state that is the same on all ranks, and so can store only a shared value.
    pub fn shared_state(&self, name: &str, shape: Shape, start: Start) -> Value<'_> {
        let numbers = [shape.rows as f64, shape.columns as f64, f64::from(start == Start::Noise)];
        self.push("shared-state", &[], &numbers, name, shape)
    }

    /// Hands a 1 × 1 matrix to the policy, which reads its recent mean with [`reported`](crate::Parameter::reported).
    pub fn report(&self, name: &str, value: Value) {
        self.push("report", &[value], &[], name, value.shape);
    }

    /// The sum over the ranks. That of a matrix is exact. That of a packed value is taken by owner, and packed alike.
    pub fn sum<T: Summable>(&self, value: T) -> T {
        value.exchange("all-sum")
    }

    /// The mean over the ranks, taken as the [sum](Self::sum) is.
    pub fn mean<T: Summable>(&self, value: T) -> T {
        value.exchange("all-mean")
    }

    /// Every rank's packed value. Its bytes grow with the number of ranks.
    pub fn gather<'step>(&self, packed: Packed<'step>) -> Gathered<'step> {
        Gathered(packed.0.apply("gather", &[]))
    }
}

/// What can be summed over the ranks: a [`Value`] or a [`Packed`].
pub trait Summable {
    #[doc(hidden)]
    fn exchange(self, name: &str) -> Self;
}

impl Summable for Value<'_> {
    fn exchange(self, name: &str) -> Self {
        self.apply(name, &[])
    }
}

impl Summable for Packed<'_> {
    fn exchange(self, name: &str) -> Self {
        Self(self.0.exchange(name))
    }
}
