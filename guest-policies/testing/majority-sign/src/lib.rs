//! A majority vote on signs, which is also the manual's example of a program in Rust.

use bucketline_policy::{Bucket, Model, Recipe, Reduction, Rounding, Step, Value, export_reduction};

/// Gives each value the sign that most ranks have for it, at one bit a value.
#[derive(serde::Deserialize, schemars::JsonSchema)]
struct MajoritySign {}

fn vote(step: &Step) -> Value<'_> {
    step.between_ranks();
    let signs = step.gradient().sign().quantize(1, 1024, Rounding::Nearest);
    step.sum(signs).unpack().sign()
}

impl Reduction for MajoritySign {
    fn recipes(&mut self, _: &Model, buckets: &[Bucket]) -> Result<Vec<Recipe>, String> {
        Ok(buckets.iter().map(|bucket| Recipe::programs(bucket, |_, step| Some(vote(step)))).collect())
    }
}

export_reduction!(MajoritySign);
