//! Statistics that a few odd steps do not move.

use schemars::JsonSchema;
use serde::Serialize;

/// Percentiles by nearest rank, so each is a value that was measured.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
pub(crate) struct Spread {
    pub(super) p10: f64,
    pub(super) p50: f64,
    pub(super) p90: f64,
    pub(super) p99: f64,
}

impl Spread {
    pub(super) fn of(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut values = Vec::from_iter(values);
        values.sort_unstable_by(f64::total_cmp);
        let at = |percent: usize| values.get((values.len() * percent).div_ceil(100).checked_sub(1)?).copied();
        Some(Self { p10: at(10)?, p50: at(50)?, p90: at(90)?, p99: at(99)? })
    }
}

/// Time is worth a person's notice if it is at least a millisecond and this share of a step.
pub(super) fn notable_us(share: f64, step_us: f64) -> f64 {
    (share * step_us).max(1000.0)
}

pub(super) fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    Spread::of(values).map(|spread| spread.p50)
}

pub(super) fn mean(values: impl IntoIterator<Item = u64>) -> Option<f64> {
    let (sum, count) = values.into_iter().fold((0.0, 0.0), |(sum, count), value| (sum + value as f64, count + 1.0));
    (count > 0.0).then(|| (sum / count).round())
}

/// Of equally common values, the greatest.
pub(super) fn commonest<T: Ord + Copy>(values: impl IntoIterator<Item = T>) -> Option<T> {
    let mut values = Vec::from_iter(values);
    values.sort_unstable();
    values.chunk_by(T::eq).max_by_key(|run| run.len()).map(|run| run[0])
}

#[cfg(test)]
mod tests {
    use super::{Spread, commonest, mean};

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let of = |count: u32| Spread::of((1..=count).rev().map(f64::from));
        assert_eq!(of(200), Some(Spread { p10: 20.0, p50: 100.0, p90: 180.0, p99: 198.0 }));
        assert_eq!(of(3), Some(Spread { p10: 1.0, p50: 2.0, p90: 3.0, p99: 3.0 }));
        assert_eq!(of(0), None);
    }

    #[test]
    fn a_mean_cannot_overflow() {
        assert_eq!(mean([u64::MAX, u64::MAX]), Some(u64::MAX as f64));
        assert_eq!(mean([]), None);
    }

    #[test]
    fn the_commonest_value_need_not_come_in_a_row() {
        assert_eq!(commonest([1, 2, 2, 1, 3, 1]), Some(1));
    }
}
