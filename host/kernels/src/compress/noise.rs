//! Random numbers that depend on a seed and a position alone. Stored policy state resumes by them, so they must not change.

use super::simd::vectorised;

/// A seed that depends on both arguments.
pub fn mix(seed: u64, more: u64) -> u64 {
    let mixed = (seed.rotate_left(23) ^ more).wrapping_add(0x9e37_79b9_7f4a_7c15);
    let mixed = (mixed ^ (mixed >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ (mixed >> 31)
}

#[inline(always)]
fn bits(seed: u64, position: u32) -> u32 {
    let mixed = position.wrapping_add(seed as u32).wrapping_mul(0x9e37_79b1);
    let mixed = (mixed ^ (mixed >> 15) ^ (seed >> 32) as u32).wrapping_mul(0x85eb_ca6b);
    let mixed = (mixed ^ (mixed >> 13)).wrapping_mul(0xc2b2_ae35);
    mixed ^ (mixed >> 16)
}

/// Between -0.5 and 0.5, both left out.
#[inline(always)]
pub fn uniform(seed: u64, position: u32) -> f32 {
    ((bits(seed, position) >> 16) as i32 as f32 - 32767.5) / 65536.0
}

/// With mean 0 and variance 1: each value is the scaled sum of four uniform ones.
pub fn fill_with_noise(seed: u64, values: &mut [f32]) {
    fill_with_noise_from(seed, 0, values);
}

/// The same from position `first` on.
pub fn fill_with_noise_from(seed: u64, first: usize, values: &mut [f32]) {
    let seeds = [0, 1, 2, 3].map(|draw| mix(seed, draw));
    vectorised(
        #[inline(always)]
        || {
            for (position, value) in values.iter_mut().enumerate() {
                let [a, b, c, d] = seeds;
                let at = (first + position) as u32;
                *value = (uniform(a, at) + uniform(b, at) + uniform(c, at) + uniform(d, at)) * 3_f32.sqrt();
            }
        },
    );
}
