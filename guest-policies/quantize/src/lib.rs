//! The `quantize` policy.

use bucketline_policy::{Bucket, Model, Recipe, Reduction, export_reduction};
use compressors::quantize;
use schemars::JsonSchema;
use serde::Deserialize;

/// The mean, with each value sent in a few bits. It loses precision.
#[derive(Deserialize, JsonSchema)]
struct Quantize {
    /// The bits a value, from 2 to 8. Below 4, a rank adds what it rounded off to its next gradient.
    #[serde(default = "default_bits")]
    #[schemars(range(min = 2, max = 8))]
    bits: u32,
    /// Whether the rows of sparse gradients are quantised too.
    #[serde(default)]
    sparse: bool,
}

fn default_bits() -> u32 {
    8
}

impl Reduction for Quantize {
    fn start(&mut self) -> Result<(), String> {
        if (2..=8).contains(&self.bits) { Ok(()) } else { Err("`bits`: give a whole number from 2 to 8".into()) }
    }

    fn recipes(&mut self, _: &Model, buckets: &[Bucket]) -> Result<Vec<Recipe>, String> {
        let recipe = |bucket: &Bucket| match bucket.is_sparse() && self.sparse {
            true => Recipe::mean().sparse_bits(self.bits),
            false => Recipe::programs(bucket, |_, step| quantize(step, self.bits)),
        };
        Ok(buckets.iter().map(recipe).collect())
    }
}

export_reduction!(Quantize);
