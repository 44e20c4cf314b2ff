//! Top-k with error feedback as `encode` and `combine`, for tests of custom guests that keep state.

mod select;

use bucketline_policy::{
    Bucket, Chunk, CustomReduction, Encoding, Fallback, Model, Recipe, Reduction, export_custom_reduction,
};
use schemars::JsonSchema;
use serde::Deserialize;

/// A value that is sent: its index in the chunk, then its bits, both little-endian.
const ENTRY_BYTES: usize = 8;

/// Each rank sends only its largest values, and adds the rest to its next gradient. It loses precision.
#[derive(Deserialize, JsonSchema)]
struct TopK {
    /// The share of the values that is sent: above 0, and at most 1.
    #[serde(default = "default_fraction")]
    #[schemars(range(max = 1), extend("exclusiveMinimum" = 0))]
    fraction: f64,
}

fn default_fraction() -> f64 {
    0.1
}

impl Reduction for TopK {
    fn start(&mut self) -> Result<(), String> {
        if self.fraction > 0.0 && self.fraction <= 1.0 {
            Ok(())
        } else {
            Err("`fraction`: give a number above 0 and at most 1, such as 0.01".into())
        }
    }

    fn recipes(&mut self, _: &Model, buckets: &[Bucket]) -> Result<Vec<Recipe>, String> {
        let recipe = |bucket: &Bucket| if bucket.is_sparse() { Recipe::mean() } else { Recipe::custom(Fallback::Mean) };
        Ok(buckets.iter().map(recipe).collect())
    }
}

impl CustomReduction for TopK {
    fn encode(&mut self, _: &Chunk, mut encoding: Encoding) -> Result<Vec<u8>, String> {
        // The residual is kept unscaled, so that it outlasts a change of scale.
        let scale = encoding.loss_scale().filter(|scale| scale.is_normal()).unwrap_or(1.0);
        let mut totals = std::mem::take(&mut encoding.values);
        for (total, residual) in totals.iter_mut().zip(&encoding.state) {
            *total += residual * scale;
        }

        let count = ((self.fraction * totals.len() as f64).ceil() as usize).clamp(1, totals.len());
        let mut entries = Vec::with_capacity(count);
        let mut overflowed = false;
        for index in select::largest(&totals, count) {
            let total = std::mem::take(&mut totals[index]);
            overflowed |= !total.is_finite();
            entries.push((index as u64 | (u64::from(total.to_bits()) << 32)).to_le_bytes());
        }

        // An infinity that stayed behind would spoil every later step.
        if !overflowed {
            if scale != 1.0 {
                totals.iter_mut().for_each(|total| *total /= scale);
            }
            encoding.set_state(&totals);
        }
        Ok(entries.into_flattened())
    }

    fn combine(&mut self, chunk: &Chunk, parts: &[Vec<u8>]) -> Result<Vec<f32>, String> {
        let mut sums = vec![0.0_f32; chunk.value_count()];
        for &entry in parts.iter().flat_map(|part| part.as_chunks::<ENTRY_BYTES>().0) {
            let entry = u64::from_le_bytes(entry);
            let sum = sums.get_mut(entry as u32 as usize).ok_or("a rank sent an index beyond the chunk")?;
            *sum += f32::from_bits((entry >> 32) as u32);
        }
        let ranks = parts.len() as f32;
        sums.iter_mut().for_each(|sum| *sum /= ranks);
        Ok(sums)
    }
}

export_custom_reduction!(TopK);
