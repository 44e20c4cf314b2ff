//! The loss scaler's rule, which is that of PyTorch's `GradScaler`, and its vote on overflow.

/// Sums below this are exact in f32.
const EXACT_IN_F32: f64 = (1 << 24) as f64;

/// How a scale moves.
#[derive(Clone, Copy, Debug)]
pub struct Rule {
    /// The scale is multiplied by this after `growth_interval` clean steps.
    pub growth_factor: f64,
    /// And by this after an overflow.
    pub backoff_factor: f64,
    /// A number of steps.
    pub growth_interval: u64,
}

impl Rule {
    /// The scale and the number of clean steps in a row, after one more step.
    pub fn next(self, scale: f32, clean_steps: u32, overflowed: bool) -> (f32, u32) {
        // PyTorch keeps the count in an i32.
        let clean_steps = clean_steps.saturating_add(1).min(i32::MAX as u32);
        let factor = match overflowed {
            true => self.backoff_factor,
            false if u64::from(clean_steps) >= self.growth_interval.min(i32::MAX as u64) => self.growth_factor,
            false => return (scale, clean_steps),
        };
        let moved = (f64::from(scale) * factor) as f32;
        // A scale of zero or infinity could never recover.
        (if moved.is_normal() { moved } else { scale }, 0)
    }
}

/// What one of `ranks` adds to a sum in f32, to vote.
///
/// A rank in a `Join` that does not list the scaler adds a zero to a sum of that very type and shape. So every vote
/// counts 1, to show who is missing, and an overflow counts the number of ranks on top.
pub fn ballot(ranks: u32, overflowed: bool) -> f64 {
    1.0 + f64::from(ranks) * f64::from(overflowed)
}

/// Whether any rank overflowed, given the `total` of their ballots; or else how many have not voted.
pub fn count_ballots(ranks: u32, total: f64) -> Result<bool, u32> {
    match (total as u32).checked_rem(ranks) {
        Some(voters @ 1..) if total < EXACT_IN_F32 => Err(ranks - voters),
        _ => Ok(total > f64::from(ranks)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scale_stays_where_it_could_not_recover() {
        let rule = Rule { growth_factor: 2.0, backoff_factor: 0.5, growth_interval: 2 };
        assert_eq!([rule.next(8.0, 0, false), rule.next(8.0, 7, false)], [(8.0, 1), (16.0, 0)]);
        assert_eq!(rule.next(8.0, 1, true), (4.0, 0));
        assert_eq!(rule.next(f32::MIN_POSITIVE, 0, true), (f32::MIN_POSITIVE, 0));
        assert_eq!(rule.next(f32::MAX, 1, false), (f32::MAX, 0));
    }

    #[test]
    fn the_ballots_show_an_overflow_and_the_ranks_that_are_missing() {
        let count = |votes: &[bool]| count_ballots(3, votes.iter().map(|&vote| ballot(3, vote)).sum());
        assert_eq!(
            [count(&[false; 3]), count(&[false, true, false]), count(&[true; 3])],
            [Ok(false), Ok(true), Ok(true)]
        );
        assert_eq!([count(&[true]), count(&[false, true])], [Err(2), Err(1)]);
    }
}
