//! Arithmetic on values, with a number allowed on either side.

use std::ops::{Add, Div, Mul, Neg, Sub};

use super::Value;

macro_rules! operator {
    ($trait:ident, $method:ident, $name:literal) => {
        impl $trait for Value<'_> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.element_wise($name, other)
            }
        }

        impl $trait<f64> for Value<'_> {
            type Output = Self;

            fn $method(self, number: f64) -> Self {
                self.element_wise($name, self.step.constant(number))
            }
        }

        impl<'step> $trait<Value<'step>> for f64 {
            type Output = Value<'step>;

            fn $method(self, value: Value<'step>) -> Value<'step> {
                value.step.constant(self).element_wise($name, value)
            }
        }
    };
}

operator!(Add, add, "add");
operator!(Sub, sub, "subtract");
operator!(Mul, mul, "multiply");
operator!(Div, div, "divide");

impl Neg for Value<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.apply("negate", &[])
    }
}
