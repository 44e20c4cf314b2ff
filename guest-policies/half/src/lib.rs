//! The `half` policy.

use bucketline_policy::{Bucket, Model, Recipe, Reduction, export_reduction};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The mean, with dense float32 and float64 buckets sent as 16-bit floats. It loses precision.
#[derive(Deserialize, JsonSchema)]
struct Half {
    /// The type on the wire.
    #[serde(default)]
    dtype: Wire,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Wire {
    #[default]
    Bfloat16,
    Float16,
}

impl Reduction for Half {
    fn recipes(&mut self, _: &Model, buckets: &[Bucket]) -> Result<Vec<Recipe>, String> {
        let wire = match self.dtype {
            Wire::Bfloat16 => "bfloat16",
            Wire::Float16 => "float16",
        };
        let recipe = |bucket: &Bucket| match bucket.element_type().as_str() {
            "float32" | "float64" if !bucket.is_sparse() => Recipe::mean().wire(wire),
            _ => Recipe::mean(),
        };
        Ok(buckets.iter().map(recipe).collect())
    }
}

export_reduction!(Half);
