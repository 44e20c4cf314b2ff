//! The test guest `custom-top-k` against a plain sort.

use bucketline_core::{Encoding, Library, MAX_CHUNK_VALUES};
use serde_json::json;

use crate::support::{CUSTOM_TOP_K, SANDBOX, assert_mentions, chunk, invalid, mine, noise, reduce};

/// What is sent, with zeros for the rest. Leaves the rest in `residual`.
fn reference(fraction: f64, values: &[f32], scale: f32, residual: &mut [f32]) -> Vec<f32> {
    let mut totals: Vec<f32> = values.iter().zip(&*residual).map(|(value, kept)| value + kept * scale).collect();
    let mut order: Vec<usize> = (0..totals.len()).collect();
    order.sort_by(|&a, &b| totals[b].abs().total_cmp(&totals[a].abs()));
    let mut sent = vec![0.0; totals.len()];
    for &index in &order[..(fraction * order.len() as f64).ceil() as usize] {
        sent[index] = std::mem::take(&mut totals[index]);
    }
    residual.iter_mut().zip(totals).for_each(|(kept, total)| *kept = total / scale);
    sent
}

/// A step for each of `scales`, with a rank for each of `gradients`.
#[track_caller]
fn assert_matches(fraction: f64, gradients: &[Vec<f32>], scales: &[Option<f32>]) {
    let mut codec = SANDBOX.codec(&mine(CUSTOM_TOP_K), &json!({ "fraction": fraction })).unwrap();
    let len = gradients[0].len();
    let mut states = vec![(vec![0.0; len], vec![0.0; len]); gradients.len()];
    for &loss_scale in scales {
        let scale = loss_scale.unwrap_or(1.0);
        let (mut parts, mut sums, mut result) = (Vec::new(), vec![0.0; len], vec![0.0; len]);
        for (rank, (gradient, (state, residual))) in gradients.iter().zip(&mut states).enumerate() {
            let values: Vec<f32> = gradient.iter().map(|value| value * scale).collect();
            parts.push(codec.encode(chunk(len), Encoding { rank, values: &values, loss_scale, state }).unwrap());
            sums.iter_mut().zip(reference(fraction, &values, scale, residual)).for_each(|(sum, sent)| *sum += sent);
            assert!(state == residual, "the residual differs for {fraction} of {len}");
        }
        codec.combine(chunk(len), &parts.iter().map(Vec::as_slice).collect::<Vec<_>>(), &mut result).unwrap();
        assert!(sums.iter().map(|sum| sum / gradients.len() as f32).eq(result), "{fraction} of {len}");
    }
}

#[test]
fn it_matches_over_steps_and_changes_of_scale() {
    for len in [1, 2, 31, 33, 1000, 20_011] {
        for fraction in [1e-9, 0.01, 0.3, 1.0] {
            let gradients = [1, 2, 3].map(|seed| noise(seed, len));
            assert_matches(fraction, &gradients, &[None, Some(65536.0), Some(1024.0), Some(3.0)]);
        }
    }
}

#[test]
fn ties_go_to_the_lower_index() {
    let coarse = noise(4, 20_011).iter().map(|value| (value * 3.0).round()).collect();
    let mostly_zeros = noise(5, 20_011).iter().map(|&value| if value > 0.995 { value } else { 0.0 }).collect();
    assert_matches(0.01, &[coarse, mostly_zeros, vec![0.0; 20_011], vec![-1.0; 20_011]], &[None, None]);
}

#[test]
fn a_sample_that_misleads_changes_nothing() {
    // The large values are exactly those that are sampled.
    let mut values = noise(6, MAX_CHUNK_VALUES);
    for sample in 0..2048_u32 {
        values[sample.wrapping_mul(0x9e37_79b9) as usize >> 14] *= 1000.0;
    }
    assert_matches(0.01, &[values], &[None]);
}

#[test]
fn the_largest_chunk_fits_the_fuel_in_any_order() {
    let rising: Vec<f32> = (0..MAX_CHUNK_VALUES).map(|index| index as f32).collect();
    let gradients = [noise(7, MAX_CHUNK_VALUES), rising, vec![1.0; MAX_CHUNK_VALUES]];
    for fraction in [0.01, 0.5, 1.0] {
        assert_matches(fraction, &gradients, &[None]);
    }
}

#[test]
fn by_default_a_tenth_is_sent() {
    let mut codec = SANDBOX.codec(&mine(CUSTOM_TOP_K), &json!({})).unwrap();
    assert_eq!(reduce(&mut *codec, &[noise(8, 1001)]).unwrap().iter().filter(|&&mean| mean != 0.0).count(), 101);
}

#[test]
fn a_sum_that_overflows_is_sent_and_leaves_the_residual_alone() {
    let mut codec = SANDBOX.codec(&mine(CUSTOM_TOP_K), &json!({})).unwrap();
    let (mut state, mut result) = ([1e38; 2], [0.0; 2]);
    let part =
        codec.encode(chunk(2), Encoding { rank: 0, values: &[0.0; 2], loss_scale: Some(8.0), state: &mut state });
    codec.combine(chunk(2), &[&part.unwrap()], &mut result).unwrap();
    assert_eq!((result, state), ([f32::INFINITY, 0.0], [1e38; 2]));
}

#[test]
fn a_fraction_out_of_range_is_refused() {
    for fraction in [0.0, -0.5, 1.01] {
        let outcome = SANDBOX.codec(&mine(CUSTOM_TOP_K), &json!({ "fraction": fraction }));
        assert_mentions(invalid(outcome), &["`fraction`", "at most 1"]);
    }
}
