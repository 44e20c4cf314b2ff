use bucketline_kernels::compress::{Dither, Packing, Rounding, fill_with_noise};
use proptest::prelude::*;

use crate::seeded;

fn noise(seed: u64, len: usize) -> Vec<f32> {
    let mut values = vec![0.0; len];
    fill_with_noise(seed, &mut values);
    values
}

fn round_trip(packing: Packing, values: &[f32], seed: u64) -> Vec<f32> {
    let (mut packed, mut unpacked) = (vec![0; packing.bytes(values.len())], vec![f32::NAN; values.len()]);
    packing.pack(values, Dither { seed, first: 0 }, &mut packed);
    packing.unpack(&packed, &mut unpacked);
    unpacked
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_quantised_value_is_within_half_a_level(bits in 2..=8_usize, groups in 1..5_usize, len in 1..700_usize, exponent in -90..120) {
        let values: Vec<_> = noise(len as u64, len).iter().map(|value| value * 2_f32.powi(exponent)).collect();
        let unpacked = round_trip(Packing::Quantize { bits, block: 64 * groups, rounding: Rounding::Nearest }, &values, 0);
        for (values, unpacked) in values.chunks(64 * groups).zip(unpacked.chunks(64 * groups)) {
            let level = values.iter().fold(0.0, |largest, value| value.abs().max(largest)) / ((1 << (bits - 1)) - 1) as f32;
            prop_assert!(values.iter().zip(unpacked).all(|(value, got)| (value - got).abs() <= 0.505 * level));
        }
    }

    #[test]
    fn any_bytes_unpack_without_a_panic(bits in 1..=8_usize, k in 1..9_usize, len in 1..300_usize, byte: u8) {
        for packing in [Packing::Quantize { bits, block: 128, rounding: Rounding::Nearest }, Packing::TopK { k, block: 8 }] {
            let mut unpacked = vec![f32::MAX; len];
            packing.unpack(&vec![byte; packing.bytes(len)], &mut unpacked);
            prop_assert!(!unpacked.contains(&f32::MAX));
        }
    }
}

#[test]
fn stochastic_rounding_is_right_on_average() {
    let values = noise(1, 64);
    let packing = Packing::Quantize { bits: 2, block: 64, rounding: Rounding::Stochastic };
    let draws: Vec<_> =
        (0..4000).map(|seed| round_trip(packing, &values, bucketline_kernels::compress::mix(seed, 0))).collect();
    for (at, value) in values.iter().enumerate() {
        assert!((draws.iter().map(|draw| draw[at]).sum::<f32>() / 4000.0 - value).abs() < 0.08);
    }
}

#[test]
fn zeros_stay_zeros_and_a_nan_is_never_packed_away() {
    let quantize = |bits| Packing::Quantize { bits, block: 64, rounding: Rounding::Nearest };
    for packing in [quantize(1), quantize(4), quantize(8), Packing::TopK { k: 1, block: 64 }] {
        assert_eq!(round_trip(packing, &[0.0; 70], 0), [0.0; 70]);
        assert!(round_trip(packing, &[1.0, f32::from_bits(u32::MAX), 3.0], 0)[1].is_nan());
    }
}

#[test]
fn noise_has_mean_0_and_variance_1_and_never_changes() {
    let values = noise(7, 100_000);
    let moment = |power| values.iter().map(|value| f64::from(*value).powi(power)).sum::<f64>() / 1e5;
    assert!(moment(1).abs() < 0.01 && (moment(2) - 1.0).abs() < 0.02);
    assert_eq!(values[..2], [1.419_501_4, 0.963_363_4]);
}
