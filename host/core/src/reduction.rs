//! A dense bucket's reduction as data. A backend scales and converts, sums over the ranks, and scales and converts back.

use bucketline_kernels::DType;

use crate::plan::Bucket;
use crate::{Recipe, Shares, Total};

/// Values are multiplied by the one and divided by the other.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Scaling {
    pub multiplier: f64,
    pub divisor: f64,
}

impl Scaling {
    /// Changes nothing.
    pub const NONE: Self = Self { multiplier: 1.0, divisor: 1.0 };
}

/// A sum over the ranks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sum {
    /// The total is divided by this before it is rounded.
    pub divisor: usize,
    /// Whether 16-bit values are rounded after each rank's are added, and not summed in f32.
    pub rounds_each: bool,
}

/// How one rank's values get into a sum.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DenseSum {
    /// Comes first.
    pub before: Scaling,
    /// The real type that the values then travel in.
    pub wire: DType,
    /// How they are added.
    pub sum: Sum,
    /// The number of ranks that `before` and `sum` divide by.
    divided_by: usize,
}

impl DenseSum {
    /// For a rank of that `weight`, once the ranks know each other's. Also returns the scaling of the result.
    pub fn agreed(bucket: &Bucket, shares: Shares, weight: f64) -> (Self, Scaling) {
        let (Recipe { predivide, total, .. }, ranks) = (bucket.recipe, shares.ranks.max(1));
        let divisor = if divides_early(bucket.recipe) { ranks } else { 1 };
        let before = Scaling { multiplier: shares.factor(weight), divisor: predivide };
        let after = Scaling {
            multiplier: predivide,
            divisor: if total == Total::Mean { (ranks / divisor) as f64 } else { 1.0 },
        };
        let sum = Sum { divisor, rounds_each: bucket.recipe.rounds_each() };
        (Self { before, wire: bucket.wire(), sum, divided_by: divisor }, after)
    }

    /// For a bucket that is launched before the `ranks` know each other's weights. `weight` is this one's over a unit
    /// that all share, and [`Self::after`] makes up for the rest.
    pub(crate) fn ahead(bucket: &Bucket, ranks: usize, weight: f64, in_place: bool) -> Self {
        let (wire, is_wide) = (bucket.wire(), bucket.is_summed_wider());
        let ranks = if divides_early(bucket.recipe) { ranks } else { 1 };
        // An f16 sum may overflow where its mean does not, and a sum in place gets no later pass.
        let first = if (wire == DType::F16 && !is_wide) || in_place { ranks } else { 1 };
        // With more f16 could overflow, so the bucket will be summed again.
        let weight = if wire == DType::F16 { weight.min(1.0) } else { weight };
        let before = Scaling { multiplier: weight / first as f64, divisor: bucket.recipe.predivide };
        let sum = Sum { divisor: if is_wide { ranks } else { 1 }, rounds_each: bucket.recipe.rounds_each() };
        Self { before, wire, sum, divided_by: first * sum.divisor }
    }

    /// The scaling of the result of a sum that was launched ahead with that `unit` of weight.
    pub(crate) fn after(&self, recipe: Recipe, shares: Shares, unit: f64) -> Scaling {
        let multiplier = recipe.predivide * self.divided_by as f64 * (unit / shares.mean);
        let divisor = if recipe.total == Total::Mean { shares.ranks.max(1) as f64 } else { 1.0 };
        if multiplier == divisor { Scaling::NONE } else { Scaling { multiplier, divisor } }
    }
}

/// A pre-divided mean is summed first: dividing twice before rounding would throw small values away.
fn divides_early(recipe: Recipe) -> bool {
    recipe.total == Total::Mean && recipe.predivide == 1.0
}
