use bucketline_policy::{
    Bucket, Chunk, CustomReduction, Encoding, Fallback, Model, Recipe, Reduction, export_custom_reduction,
};

/// The mean of gradients that are rounded to one byte a value.
#[derive(serde::Deserialize, schemars::JsonSchema)]
struct OneByte {
    /// What a step falls back to if this policy fails.
    #[serde(default)]
    fallback: Fallback,
}

impl Reduction for OneByte {
    fn recipes(&mut self, _: &Model, buckets: &[Bucket]) -> Result<Vec<Recipe>, String> {
        let recipe = |bucket: &Bucket| if bucket.is_sparse() { Recipe::mean() } else { Recipe::custom(self.fallback) };
        Ok(buckets.iter().map(recipe).collect())
    }
}

impl CustomReduction for OneByte {
    /// The unit, and then each value as a number of units.
    fn encode(&mut self, _: &Chunk, encoding: Encoding) -> Result<Vec<u8>, String> {
        let unit = encoding.values.iter().fold(0.0, |most: f32, value| most.max(value.abs())) / 127.0;
        let counts = encoding.values.iter().map(|value| ((value / unit).round_ties_even() as i8).cast_unsigned());
        Ok(unit.to_le_bytes().into_iter().chain(counts).collect())
    }

    fn combine(&mut self, chunk: &Chunk, parts: &[Vec<u8>]) -> Result<Vec<f32>, String> {
        let mut mean = vec![0.0; chunk.value_count()];
        for part in parts {
            let (unit, counts) = part.split_first_chunk().ok_or("a rank sent no unit")?;
            let share = f32::from_le_bytes(*unit) / parts.len() as f32;
            for (value, count) in mean.iter_mut().zip(counts) {
                *value += share * f32::from(count.cast_signed());
            }
        }
        Ok(mean)
    }
}

export_custom_reduction!(OneByte);
