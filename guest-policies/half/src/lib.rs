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
    /// Whether the rows of sparse gradients are sent so too.
    #[serde(default)]
    sparse: bool,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Wire {
    #[default]
    Bfloat16,
    Float16,
}

impl Reduction for Half {
    fn recipes(&mut self, model: &Model, buckets: &[Bucket]) -> Result<Vec<Recipe>, String> {
        let wire = match self.dtype {
            Wire::Bfloat16 => "bfloat16",
            Wire::Float16 => "float16",
        };
        let mut dense = Recipe::mean().wire(wire);
        // The sum of a host's ranks would else cross the link as float32.
        if (2..model.ranks()).contains(&model.hosts()) {
            dense = dense.accumulate_f32(false);
            if matches!(self.dtype, Wire::Float16) {
                dense = dense.predivide(model.ranks().into());
            }
        }
        let recipe = |bucket: &Bucket| match bucket.element_type().as_str() {
            "float32" | "float64" if !bucket.is_sparse() => dense.clone(),
            "float32" | "float64" if self.sparse => Recipe::mean().wire(wire),
            _ => Recipe::mean(),
        };
        Ok(buckets.iter().map(recipe).collect())
    }
}

export_reduction!(Half);
