//! Operations on each element, and sums and maxima of runs.

use super::simd::vectorised;

const LANES: usize = 16;

/// An operation on two values.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Binary {
    Add,
    Subtract,
    Multiply,
    Divide,
    Maximum,
    Minimum,
}

/// An operation on one value.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Unary {
    Negate,
    Abs,
    Sign,
    Sqrt,
}

/// An operation that makes one value of many.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Fold {
    Sum,
    Max,
}

/// Unlike `f32::max`, it keeps a NaN, and which zero it gives does not depend on the CPU.
#[inline(always)]
fn maximum(a: f32, b: f32) -> f32 {
    if a >= b || a.is_nan() { a } else { b }
}

/// Gives `$body` the operation as a closure of its own type, so that each gets its own loop.
macro_rules! with_operation {
    ($binary:expr, $operation:ident => $body:expr) => {
        with_operation!(@ $binary, $operation => $body;
            Add |a: f32, b: f32| a + b, Subtract |a: f32, b: f32| a - b, Multiply |a: f32, b: f32| a * b,
            Divide |a: f32, b: f32| a / b, Maximum maximum, Minimum |a: f32, b: f32| -maximum(-a, -b))
    };
    (@ $binary:expr, $operation:ident => $body:expr; $($variant:ident $closure:expr),*) => {
        vectorised(#[inline(always)] || match $binary {
            $(Binary::$variant => { let $operation = $closure; $body })*
        })
    };
}

impl Binary {
    /// Replaces each of `values`, which are the left operands unless it `is_reversed`. `other` is as long, or one value.
    pub(super) fn apply(self, values: &mut [f32], other: &[f32], is_reversed: bool) {
        with_operation!(self, operation => match (other, is_reversed) {
            (&[b], false) => for a in values { *a = operation(*a, b) },
            (&[b], true) => for a in values { *a = operation(b, *a) },
            (_, false) => for (a, &b) in values.iter_mut().zip(other) { *a = operation(*a, b) },
            (_, true) => for (a, &b) in values.iter_mut().zip(other) { *a = operation(b, *a) },
        });
    }
}

impl Unary {
    /// Replaces each of `values`.
    pub(super) fn apply(self, values: &mut [f32]) {
        #[inline(always)]
        fn each(values: &mut [f32], operation: impl Fn(f32) -> f32) {
            for value in values {
                *value = operation(*value);
            }
        }
        vectorised(
            #[inline(always)]
            || match self {
                Self::Negate => each(values, |value| -value),
                Self::Abs => each(values, f32::abs),
                Self::Sign => each(values, |value| if value == 0.0 { 0.0 } else { value.signum() }),
                Self::Sqrt => each(values, f32::sqrt),
            },
        );
    }
}

impl Fold {
    /// Gives `out` one value for each `block` of `values`.
    pub(super) fn apply(self, values: &[f32], block: usize, out: &mut [f32]) {
        vectorised(
            #[inline(always)]
            || {
                for (out, values) in out.iter_mut().zip(values.chunks(block)) {
                    *out = match self {
                        Self::Sum => fold(values, 0.0, |total, value| total + f64::from(value), |a, b| a + b) as f32,
                        Self::Max => fold(values, f32::NEG_INFINITY, maximum, maximum),
                    };
                }
            },
        );
    }
}

/// In a fixed number of lanes, which are then joined in order.
#[inline(always)]
pub fn fold<T: Copy>(values: &[f32], start: T, add: impl Fn(T, f32) -> T, join: impl Fn(T, T) -> T) -> T {
    let (mut lanes, (runs, rest)) = ([start; LANES], values.as_chunks::<LANES>());
    for run in runs {
        for (lane, &value) in lanes.iter_mut().zip(run) {
            *lane = add(*lane, value);
        }
    }
    rest.iter().fold(lanes.into_iter().fold(start, join), |total, &value| add(total, value))
}
