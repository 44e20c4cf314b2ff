use bucketline_policy::{Bucket, Model, Recipe, Reduction, Size, export_reduction};

/// Sends large float32 buckets as bfloat16, and the rest without loss.
#[derive(serde::Deserialize, schemars::JsonSchema)]
struct HalveLarge {
    /// The size in MiB from which a bucket counts as large.
    #[serde(default = "default_from_mb")]
    from_mb: Size,
}

fn default_from_mb() -> Size {
    Size::mib(1)
}

impl Reduction for HalveLarge {
    fn recipes(&mut self, _: &Model, buckets: &[Bucket]) -> Result<Vec<Recipe>, String> {
        let recipe = |bucket: &Bucket| {
            let halves = bucket.element_type() == "float32" && !bucket.is_sparse();
            if halves && bucket.bytes() >= self.from_mb.bytes() {
                Recipe::mean().wire("bfloat16")
            } else {
                Recipe::mean()
            }
        };
        Ok(buckets.iter().map(recipe).collect())
    }
}

export_reduction!(HalveLarge);
