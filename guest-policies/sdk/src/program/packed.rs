//! Values in the form in which they travel.

use super::Value;

/// How [`Value::quantize`] rounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Rounding {
    Nearest,
    Stochastic,
}

/// A matrix that was cast, quantised or cut to its largest values.
#[derive(Clone, Copy)]
pub struct Packed<'step>(pub(super) Value<'step>);

impl<'step> Packed<'step> {
    /// The matrix that it stands for.
    pub fn unpack(self) -> Value<'step> {
        self.0.apply("unpack", &[])
    }
}

/// How [`Gathered::fold`] combines the ranks' elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Fold {
    Sum,
    Mean,
    Max,
    Min,
}

/// The packed values of all ranks.
#[derive(Clone, Copy)]
pub struct Gathered<'step>(pub(super) Value<'step>);

impl<'step> Gathered<'step> {
    /// One matrix from those of the ranks that count, element by element.
    pub fn fold(self, fold: Fold) -> Value<'step> {
        let label = match fold {
            Fold::Sum => "sum",
            Fold::Mean => "mean",
            Fold::Max => "max",
            Fold::Min => "min",
        };
        self.0.step.push("fold", &[self.0], &[], label, self.0.shape)
    }

    /// The matrix of `rank`, or zeros if that rank does not count in this step.
    pub fn part(self, rank: u32) -> Value<'step> {
        self.0.apply("part", &[rank.into()])
    }
}
