//! How much each rank's gradient counts in a step's mean.

/// What follows from all ranks' weights.
#[derive(Clone, Copy, Debug)]
pub struct Shares {
    /// How many ranks have a weight above zero. The sum is divided by this.
    pub ranks: usize,
    /// The mean of their weights, or 1 if there are none.
    pub mean: f64,
    /// The greatest of them, or 1.
    pub greatest: f64,
    /// Whether they are all the same.
    pub are_equal: bool,
}

impl Shares {
    pub(crate) fn of(weights: impl Iterator<Item = f64> + Clone) -> Self {
        let counted = weights.filter(|&weight| weight > 0.0);
        let (ranks, greatest) = (counted.clone().count(), counted.clone().reduce(f64::max).unwrap_or(1.0));
        let are_equal = counted.clone().all(|weight| weight == greatest);
        let mean = if are_equal { greatest } else { counted.map(|weight| weight / ranks as f64).sum() };
        Self { ranks, mean, greatest, are_equal }
    }

    /// What the gradient of a rank with that `weight` is multiplied by before the sum.
    pub fn factor(self, weight: f64) -> f64 {
        if self.are_equal { 1.0 } else { weight / self.mean }
    }
}
