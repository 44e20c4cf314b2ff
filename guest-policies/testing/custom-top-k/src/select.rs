//! Finds the values of largest magnitude, exactly, without sorting them all.
//!
//! A sample gives a threshold that a few more values than are wanted should pass. Only those are ranked.

use std::arch::wasm32::{f32x4, f32x4_abs, i32x4_bitmask, i32x4_gt, u32x4_splat};

const SAMPLES: usize = 2048;

/// The indices of the `count` largest magnitudes, in no order; of equal ones, the first. `count` is 1 to the length.
pub fn largest(values: &[f32], count: usize) -> impl Iterator<Item = usize> + use<> {
    let mut keys = candidates(values, count).unwrap_or_else(|| (0..values.len()).map(|at| key(values, at)).collect());
    keys.select_nth_unstable(count - 1);
    keys.truncate(count);
    keys.into_iter().map(|key| key as u32 as usize)
}

/// Ordered as the absolute values are.
fn magnitude(value: f32) -> u32 {
    value.abs().to_bits()
}

/// Least for the value that is most wanted.
fn key(values: &[f32], index: usize) -> u64 {
    (u64::from(!magnitude(values[index])) << 32) | index as u64
}

/// The keys of at least `count` values, the wanted ones among them; nothing if the sample misled.
fn candidates(values: &[f32], count: usize) -> Option<Vec<u64>> {
    let threshold = threshold(values, count)?;
    let mut keys = above(values, threshold, count);
    let ties = (0..values.len()).filter(|&index| magnitude(values[index]) == threshold);
    let missing = count.saturating_sub(keys.len());
    keys.extend(ties.take(missing).map(|index| key(values, index)));
    (keys.len() >= count).then_some(keys)
}

fn threshold(values: &[f32], count: usize) -> Option<u32> {
    let samples = SAMPLES.min(values.len() / 8);
    let expected = count as f64 / values.len() as f64 * samples as f64;
    // Three standard deviations of slack.
    let place = (expected + 3.0 * expected.sqrt()) as usize + 2;
    if place >= samples {
        return None;
    }
    // Steps of the golden ratio, since an even stride can fall on one column of a matrix.
    let index = |sample: u32| ((u64::from(sample.wrapping_mul(0x9e37_79b9)) * values.len() as u64) >> 32) as usize;
    let mut keys: Vec<u64> = (0..samples as u32).map(|sample| key(values, index(sample))).collect();
    Some(!(*keys.select_nth_unstable(place).1 >> 32) as u32)
}

fn above(values: &[f32], threshold: u32, count: usize) -> Vec<u64> {
    let mut keys = Vec::with_capacity(2 * count);
    let limit = u32x4_splat(threshold);
    let (blocks, rest) = values.as_chunks::<32>();
    for (number, block) in blocks.iter().enumerate() {
        let mut passed = 0_u32;
        for (lane, &[a, b, c, d]) in block.as_chunks::<4>().0.iter().enumerate() {
            passed |= u32::from(i32x4_bitmask(i32x4_gt(f32x4_abs(f32x4(a, b, c, d)), limit))) << (4 * lane);
        }
        while passed != 0 {
            keys.push(key(values, 32 * number + passed.trailing_zeros() as usize));
            passed &= passed - 1;
        }
    }
    let last = values.len() - rest.len()..values.len();
    keys.extend(last.filter(|&index| magnitude(values[index]) > threshold).map(|index| key(values, index)));
    keys
}
