//! The `median` policy.

use bucketline_policy::{
    Bucket, Chunk, CustomReduction, Encoding, Fallback, Model, Recipe, Reduction, export_custom_reduction,
};
use schemars::JsonSchema;
use serde::Deserialize;

/// Up to this many ranks, sorting many values side by side beats selecting for each alone.
const FEW_RANKS: usize = 16;

/// How many values are sorted side by side; the tiles of all ranks fit the first-level cache.
const TILE: usize = 256;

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
        Ok(encoding.values.iter().map(|value| value.to_le_bytes()).collect::<Vec<_>>().into_flattened())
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
    let mut tiles = vec![[0.0; TILE]; rows.len()];
    for start in (0..len).step_by(TILE) {
        for (rank, row) in rows.iter().enumerate() {
            tiles[rank].iter_mut().zip(&row[start..]).for_each(|(value, &bytes)| *value = f32::from_le_bytes(bytes));
            for upper in (1..=rank).rev() {
                let (below, above) = tiles.split_at_mut(upper);
                order(&mut below[upper - 1], &mut above[0]);
            }
        }
        let width = TILE.min(len - start);
        let (low, high) = (&tiles[(rows.len() - 1) / 2][..width], &tiles[rows.len() / 2][..width]);
        if rows.len() % 2 == 1 {
            medians.extend_from_slice(high);
        } else {
            medians.extend(low.iter().zip(high).map(|(&low, &high)| middle(low, high)));
        }
    }
    medians
}

/// Leaves the lesser of each pair in `lows`. Plain comparisons become SIMD, which `f32::min` does not.
fn order(lows: &mut [f32; TILE], highs: &mut [f32; TILE]) {
    for (low, high) in lows.iter_mut().zip(highs) {
        let (a, b) = (*low, *high);
        *low = if b < a { b } else { a };
        *high = if b < a { a } else { b };
    }
}

fn by_selecting(rows: &[Row], len: usize) -> Vec<f32> {
    let mut column = Vec::with_capacity(rows.len());
    let median = |index: usize| {
        column.clear();
        column.extend(rows.iter().map(|row| f32::from_le_bytes(row[index])));
        let (below, &mut high, _) = column.select_nth_unstable_by(rows.len() / 2, f32::total_cmp);
        if rows.len() % 2 == 1 { high } else { middle(below.iter().copied().fold(f32::MIN, f32::max), high) }
    };
    (0..len).map(median).collect()
}

fn middle(low: f32, high: f32) -> f32 {
    let sum = low + high;
    if sum.abs() <= f32::MAX { sum * 0.5 } else { low * 0.5 + high * 0.5 }
}

export_custom_reduction!(Median);
