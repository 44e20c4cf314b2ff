//! `median` against a plain sort.

use bucketline_core::{Library, MAX_COMBINED_VALUES};
use serde_json::json;

use crate::support::{SANDBOX, builtin, noise, reduce};

#[track_caller]
fn assert_matches(ranks: &[Vec<f32>]) {
    let reference = (0..ranks[0].len()).map(|index| {
        let mut column: Vec<f32> = ranks.iter().map(|values| values[index]).collect();
        column.sort_by(f32::total_cmp);
        column[(ranks.len() - 1) / 2].midpoint(column[ranks.len() / 2])
    });
    let mut codec = SANDBOX.codec(&builtin("median"), &json!({})).unwrap();
    assert!(reference.eq(reduce(&mut *codec, ranks).unwrap()), "{} ranks", ranks.len());
}

fn gradients(ranks: usize, len: usize) -> Vec<Vec<f32>> {
    (0..ranks as u64).map(|rank| noise(rank, len)).collect()
}

#[test]
fn it_matches_for_any_number_of_ranks() {
    for ranks in 1..=19 {
        assert_matches(&gradients(ranks, 1));
        assert_matches(&gradients(ranks, 777));
    }
}

#[test]
fn extreme_values_neither_overflow_nor_vanish() {
    for ranks in [2, 3, 18] {
        assert_matches(&vec![vec![f32::MAX, f32::MIN, f32::from_bits(1), -0.0]; ranks]);
    }
}

#[test]
fn the_most_that_is_combined_at_once_fits_the_limits() {
    for ranks in [16, 17, 256] {
        assert_matches(&gradients(ranks, MAX_COMBINED_VALUES / ranks));
    }
}
