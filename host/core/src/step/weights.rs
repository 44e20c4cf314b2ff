//! A device launches a bucket before the ranks know each other's weights. Each rank then multiplies it by its own
//! weight over a *unit*, which follows the last step's weights.

use std::ops::RangeInclusive;

use crate::Shares;

/// With the greatest weight outside this range of the unit, f16 was not scaled in full, or has lost its small values.
const F16_WEIGHTS: RangeInclusive<f64> = 1.0 / 32.0..=1.0;
/// The next step's unit is this many times the greatest weight.
const HEADROOM: f64 = 4.0;

#[derive(Clone, Copy, Default)]
pub struct UnitWeight(Option<f64>);

impl UnitWeight {
    pub fn get(self) -> f64 {
        self.0.unwrap_or(1.0)
    }

    /// Whether some step has had other weights than 1.
    pub fn has_weights(self) -> bool {
        self.0.is_some()
    }

    pub fn suits_f16(self, shares: Shares) -> bool {
        shares.ranks == 0 || F16_WEIGHTS.contains(&(shares.greatest / self.get()))
    }

    pub fn follow(&mut self, shares: Shares) {
        let are_ones = shares.are_equal && shares.greatest == 1.0;
        if shares.ranks > 0 && (!are_ones || self.has_weights()) {
            self.0 = Some(if are_ones { 1.0 } else { (HEADROOM * shares.greatest).min(f64::MAX) });
        }
    }
}
