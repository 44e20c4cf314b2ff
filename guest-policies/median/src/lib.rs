//! The `median` policy.

use std::arch::wasm32::{
    f32x4_abs, f32x4_add, f32x4_le, f32x4_mul, f32x4_pmax, f32x4_pmin, f32x4_splat, v128, v128_bitselect,
};

use bucketline_policy::{
    Bucket, Chunk, CustomReduction, Encoding, Fallback, Model, Recipe, Reduction, export_custom_reduction,
};
use bytemuck::{cast_slice, cast_slice_mut};
use schemars::JsonSchema;
use serde::Deserialize;

/// Up to this many ranks, sorting many values side by side beats selecting for each alone.
const FEW_RANKS: usize = 16;

/// How many values are sorted side by side; the tiles of all ranks fit the first-level cache.
const TILE: usize = 512;

/// One rank's values, little-endian.
type Row<'a> = &'a [[u8; 4]];

/// The element-wise median over the ranks, which a few ranks with wild gradients cannot move far.
#[derive(Deserialize, JsonSchema)]
struct Median {}

impl Reduction for Median {
    fn recipes(&mut self, _: &Model, buckets: &[Bucket]) -> Result<Vec<Recipe>, String> {
        let recipe = |bucket: &Bucket| if bucket.is_sparse() { Recipe::mean() } else { Recipe::custom(Fallback::Mean) };
        Ok(buckets.iter().map(recipe).collect())
    }
}

impl CustomReduction for Median {
    fn encode(&mut self, _: &Chunk, encoding: Encoding) -> Result<Vec<u8>, String> {
        Ok(cast_slice(&encoding.values).to_vec())
    }

    fn combine(&mut self, chunk: &Chunk, parts: &[Vec<u8>]) -> Result<Vec<f32>, String> {
        let len = chunk.value_count();
        if parts.is_empty() || parts.iter().any(|part| part.len() != 4 * len) {
            return Err("a rank did not send one float for each value".into());
        }
        let rows: Vec<Row> = parts.iter().map(|part| part.as_chunks().0).collect();
        Ok(if rows.len() <= FEW_RANKS { by_sorting(&rows, len) } else { by_selecting(&rows, len) })
    }
}

fn by_sorting(rows: &[Row], len: usize) -> Vec<f32> {
    let mut medians = Vec::with_capacity(len);
    let mut tiles = vec![[f32x4_splat(0.0); TILE / 4]; rows.len()];
    for start in (0..len).step_by(TILE) {
        let width = TILE.min(len - start);
        for (rank, row) in rows.iter().enumerate() {
            cast_slice_mut(&mut tiles[rank])[..width].copy_from_slice(&row[start..][..width]);
            for upper in (1..=rank).rev() {
                let (below, above) = tiles.split_at_mut(upper);
                for (low, high) in below[upper - 1].iter_mut().zip(&mut above[0]) {
                    (*low, *high) = (f32x4_pmin(*low, *high), f32x4_pmax(*low, *high));
                }
            }
        }
        let (below, above) = tiles.split_at_mut(rows.len() / 2);
        if rows.len().is_multiple_of(2) {
            above[0].iter_mut().zip(&below[below.len() - 1]).for_each(|(high, &low)| *high = middle(low, *high));
        }
        medians.extend_from_slice(&cast_slice(&above[0])[..width]);
    }
    medians
}

fn by_selecting(rows: &[Row], len: usize) -> Vec<f32> {
    let mut column = Vec::with_capacity(rows.len());
    let median = |index: usize| {
        column.clear();
        column.extend(rows.iter().map(|row| f32::from_le_bytes(row[index])));
        let (below, &mut high, _) = column.select_nth_unstable_by(rows.len() / 2, f32::total_cmp);
        if rows.len().is_multiple_of(2) { high.midpoint(below.iter().copied().fold(f32::MIN, f32::max)) } else { high }
    };
    (0..len).map(median).collect()
}

/// Halving first would lose the smallest numbers, so it is done only where the sum overflows.
fn middle(low: v128, high: v128) -> v128 {
    let (sum, half) = (f32x4_add(low, high), f32x4_splat(0.5));
    let is_finite = f32x4_le(f32x4_abs(sum), f32x4_splat(f32::MAX));
    v128_bitselect(f32x4_mul(sum, half), f32x4_add(f32x4_mul(low, half), f32x4_mul(high, half)), is_finite)
}

export_custom_reduction!(Median);
