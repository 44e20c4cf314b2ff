//! Element-wise reduction of dense operands.

use std::fmt;
use std::num::NonZeroU32;

use crate::dispatch::dispatch;
use crate::element::{Element, Exact, Number, load, store};
use crate::kernel::Kernel;
use crate::{Buffer, DType};

/// How values are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    /// The sum. Integers wrap, and booleans give their "or".
    Sum,
    /// The sum divided by a count. Integers round towards zero.
    Mean(NonZeroU32),
    /// The product.
    Product,
    /// The least; a NaN wins.
    Min,
    /// The greatest; a NaN wins.
    Max,
    /// Bitwise and.
    And,
    /// Bitwise or.
    Or,
    /// Bitwise exclusive or.
    Xor,
}

impl Op {
    /// The mean over `count` ranks, of which there is at least one.
    pub fn mean_of(count: usize) -> Self {
        Self::Mean(u32::try_from(count).ok().and_then(NonZeroU32::new).unwrap_or(NonZeroU32::MIN))
    }

    /// The name of PyTorch's `ReduceOp`, in lower case.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sum => "sum",
            Self::Mean(_) => "avg",
            Self::Product => "product",
            Self::Min => "min",
            Self::Max => "max",
            Self::And => "band",
            Self::Or => "bor",
            Self::Xor => "bxor",
        }
    }

    fn divisor(self) -> u32 {
        if let Self::Mean(count) = self { count.get() } else { 1 }
    }
}

impl fmt::Display for Op {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

/// An operation that has no meaning for a type.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("{op} is not defined for {dtype}")]
pub struct Unsupported {
    pub(crate) op: Op,
    pub(crate) dtype: DType,
}

/// Bytes that a reduction reads, writes, or both.
pub enum Operand<'a> {
    /// An input.
    In(&'a [u8]),
    /// An input that the result replaces.
    InOut(&'a mut [u8]),
    /// A place for the result.
    Out(&'a mut [u8]),
}

impl Operand<'_> {
    fn len(&self) -> usize {
        match self {
            Self::In(bytes) => bytes.len(),
            Self::InOut(bytes) | Self::Out(bytes) => bytes.len(),
        }
    }
}

/// An operation together with a type that supports it.
#[derive(Clone, Copy, Debug)]
pub struct Reduction {
    op: Op,
    dtype: DType,
    rounds_each: bool,
}

impl Reduction {
    /// Checks that `op` is defined for `dtype`.
    pub fn new(op: Op, dtype: DType) -> Result<Self, Unsupported> {
        let defined = match op {
            Op::Sum => true,
            Op::Mean(_) => dtype != DType::Bool,
            Op::Product | Op::Min | Op::Max => dtype.real() == dtype,
            Op::And | Op::Or | Op::Xor => !dtype.is_float(),
        };
        if defined { Ok(Self { op, dtype, rounds_each: false }) } else { Err(Unsupported { op, dtype }) }
    }

    /// With `rounds_each`, a sum is rounded to the element type after each input, as if there were no wider one.
    pub fn rounding_each(self, rounds_each: bool) -> Self {
        Self { rounds_each, ..self }
    }

    /// Combines the inputs in order and writes the result to every output, in one pass over memory.
    ///
    /// # Panics
    /// If the operands differ in length.
    pub fn apply(self, operands: &mut [Operand<'_>]) {
        let Some(len) = operands.first().map(Operand::len) else { return };
        assert!(operands.iter().all(|operand| operand.len() == len), "operands differ in length");
        self.run(Stage::Whole, operands);
    }

    /// How many times as long as its inputs a subtotal is.
    pub fn widening(self) -> usize {
        match self.op {
            Op::Mean(_) if !self.dtype.is_float() => size_of::<i128>() / self.dtype.size(),
            Op::Sum | Op::Mean(_) if self.rounds_each => 1,
            Op::Sum | Op::Mean(_) | Op::Product => self.dtype.accumulator().size() / self.dtype.size(),
            Op::Min | Op::Max | Op::And | Op::Or | Op::Xor => 1,
        }
    }

    /// Combines `inputs` in order, and neither divides nor rounds.
    ///
    /// # Panics
    /// If the inputs differ in length.
    pub fn subtotal(self, inputs: &[&[u8]]) -> Buffer {
        let len = inputs.first().map_or(0, |input| input.len());
        assert!(inputs.iter().all(|input| input.len() == len), "inputs differ in length");
        let mut subtotal = Buffer::scratch(len * self.widening());
        self.run_apart(Stage::Subtotal, inputs, &mut subtotal);
        subtotal
    }

    /// Combines `subtotals` in order, divides, and rounds into `output`.
    ///
    /// # Panics
    /// If a subtotal is not [`Reduction::widening`] times as long as the output.
    pub fn total(self, subtotals: &[&[u8]], output: &mut [u8]) {
        let len = output.len() * self.widening();
        assert!(subtotals.iter().all(|subtotal| subtotal.len() == len), "a subtotal has the wrong length");
        self.run_apart(Stage::Total, subtotals, output);
    }

    fn run_apart(self, stage: Stage, inputs: &[&[u8]], output: &mut [u8]) {
        let inputs = inputs.iter().map(|input| Operand::In(input));
        self.run(stage, &mut inputs.chain([Operand::Out(output)]).collect::<Vec<_>>());
    }

    fn run(self, stage: Stage, operands: &mut [Operand<'_>]) {
        let op = if (self.op, self.dtype) == (Op::Sum, DType::Bool) { Op::Max } else { self.op };
        let divisor = if stage == Stage::Subtotal { 1 } else { op.divisor() };
        let stage = if self.widening() == 1 { Stage::Whole } else { stage };
        let kernel = Reduce { op, divisor, stage, rounds_each: self.rounds_each, operands };
        match (op, self.dtype) {
            (Op::And, _) => kernel.fold::<u8>(|a, b| a & b),
            (Op::Or, _) => kernel.fold::<u8>(|a, b| a | b),
            (Op::Xor, _) => kernel.fold::<u8>(|a, b| a ^ b),
            (Op::Mean(_), DType::I8) => kernel.fold::<Exact<i8>>(Number::plus),
            (Op::Mean(_), DType::I16) => kernel.fold::<Exact<i16>>(Number::plus),
            (Op::Mean(_), DType::I32) => kernel.fold::<Exact<i32>>(Number::plus),
            (Op::Mean(_), DType::I64) => kernel.fold::<Exact<i64>>(Number::plus),
            (Op::Mean(_), DType::U8) => kernel.fold::<Exact<u8>>(Number::plus),
            (Op::Mean(_), DType::U16) => kernel.fold::<Exact<u16>>(Number::plus),
            (Op::Mean(_), DType::U32) => kernel.fold::<Exact<u32>>(Number::plus),
            (Op::Mean(_), DType::U64) => kernel.fold::<Exact<u64>>(Number::plus),
            (_, dtype) => dispatch(dtype, kernel),
        }
    }
}

impl fmt::Display for Reduction {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} of {}", self.op, self.dtype)
    }
}

/// As many f32 as fit in eight AVX registers, where they stay while the operands stream past.
const LANES: usize = 64;

/// Which of the operands are in the wide type.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// None.
    Whole,
    /// The outputs.
    Subtotal,
    /// The inputs.
    Total,
}

struct Reduce<'a, 'b> {
    op: Op,
    divisor: u32,
    stage: Stage,
    rounds_each: bool,
    operands: &'a mut [Operand<'b>],
}

impl Kernel for Reduce<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn run<E: Element>(self) {
        match self.op {
            Op::Product => self.fold::<E>(Number::times),
            Op::Min => self.fold::<E>(Number::least),
            Op::Max => self.fold::<E>(Number::greatest),
            _ if self.rounds_each && size_of::<E>() < size_of::<E::Wide>() => {
                self.fold::<E>(|a, b| E::narrow(a.plus(b)).widen());
            }
            _ => self.fold::<E>(Number::plus),
        }
    }
}

impl Reduce<'_, '_> {
    #[inline(always)]
    fn fold<E: Element>(self, combine: impl Fn(E::Wide, E::Wide) -> E::Wide + Copy) {
        let widens = const { size_of::<E>() < size_of::<E::Wide>() };
        match self.stage {
            Stage::Subtotal if widens => self.fold_into::<E, E::Wide>(combine),
            Stage::Total if widens => self.fold_into::<E::Wide, E>(combine),
            _ => self.fold_into::<E, E>(combine),
        }
    }

    #[inline(always)]
    fn fold_into<E: Element, Out: Element<Wide = E::Wide>>(
        mut self,
        combine: impl Fn(E::Wide, E::Wide) -> E::Wide + Copy,
    ) {
        let count = self.operands[0].len() / size_of::<E>();
        let whole = count - count % LANES;
        for at in (0..whole).step_by(LANES) {
            self.fold_block::<E, Out, LANES>(at, combine);
        }
        for at in whole..count {
            self.fold_block::<E, Out, 1>(at, combine);
        }
    }

    #[inline(always)]
    fn fold_block<E: Element, Out: Element<Wide = E::Wide>, const N: usize>(
        &mut self,
        at: usize,
        combine: impl Fn(E::Wide, E::Wide) -> E::Wide,
    ) {
        let mut inputs = self.operands.iter().filter_map(|operand| match operand {
            Operand::In(bytes) => Some(&**bytes),
            Operand::InOut(bytes) => Some(&**bytes),
            Operand::Out(_) => None,
        });
        let Some(first) = inputs.next() else { return };
        let mut total = load::<E, N>(first, at);
        for input in inputs {
            let next = load::<E, N>(input, at);
            for lane in 0..N {
                total[lane] = combine(total[lane], next[lane]);
            }
        }
        let result = finish::<Out, N>(total, self.divisor);
        for operand in &mut *self.operands {
            if let Operand::InOut(bytes) | Operand::Out(bytes) = operand {
                store(bytes, at, &result);
            }
        }
    }
}

/// The formula's last two steps: divide, then round once.
#[inline(always)]
pub(crate) fn finish<E: Element, const N: usize>(mut total: [E::Wide; N], divisor: u32) -> [E; N] {
    if divisor != 1 {
        for value in &mut total {
            *value = value.divided(divisor);
        }
    }
    E::narrow_all(total)
}
