//! The `top-k` policy.

use bucketline_policy::{Bucket, Fold, Model, Recipe, Reduction, Step, Value, export_reduction};
use schemars::JsonSchema;
use serde::Deserialize;

/// The longest block that the host selects from. Short blocks miss the largest values, and slow learning.
const LONGEST_BLOCK: u64 = 65_536;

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

impl TopK {
    fn program<'step>(&self, step: &'step Step) -> Value<'step> {
        let block = step.gradient().shape().size().min(LONGEST_BLOCK);
        let k = (self.fraction * block as f64).ceil() as u64;
        let residual = step.residual();
        let wanted = step.gradient() + residual;
        let sent = wanted.top_k(k, block);
        residual.store(wanted - sent.unpack());
        step.gather(sent).fold(Fold::Mean)
    }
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
        Ok(buckets.iter().map(|bucket| Recipe::programs(bucket, |_, step| Some(self.program(step)))).collect())
    }
}

export_reduction!(TopK);
