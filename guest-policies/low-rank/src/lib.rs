//! The `low-rank` policy.

use bucketline_policy::{Bucket, Model, Recipe, Reduction, Step, Value, export_reduction};
use compressors::low_rank;
use schemars::JsonSchema;
use serde::Deserialize;

/// The most columns that the host orthogonalises.
const HIGHEST_RANK: u64 = 256;

/// Sends each matrix as two thin factors, and adds what they miss to the next gradient. It loses precision.
#[derive(Deserialize, JsonSchema)]
struct LowRank {
    /// The number of columns in each factor, from 1 to 256.
    #[serde(default = "default_rank")]
    #[schemars(range(min = 1, max = 256))]
    rank: u64,
    /// The bits, from 2 to 8, that each value of the factors is sent in. By default they travel as float32.
    #[schemars(range(min = 2, max = 8))]
    bits: Option<u32>,
}

fn default_rank() -> u64 {
    16
}

impl LowRank {
    fn program<'step>(&self, step: &'step Step) -> Option<Value<'step>> {
        low_rank(step, self.rank, self.bits).map(|factored| factored.result)
    }
}

impl Reduction for LowRank {
    fn start(&mut self) -> Result<(), String> {
        if !(1..=HIGHEST_RANK).contains(&self.rank) {
            return Err(format!("`rank`: give a whole number from 1 to {HIGHEST_RANK}"));
        }
        if self.bits.is_some_and(|bits| !(2..=8).contains(&bits)) {
            return Err("`bits`: give a whole number from 2 to 8, or leave it out".into());
        }
        Ok(())
    }

    fn recipes(&mut self, _: &Model, buckets: &[Bucket]) -> Result<Vec<Recipe>, String> {
        Ok(buckets.iter().map(|bucket| Recipe::programs(bucket, |_, step| self.program(step))).collect())
    }
}

export_reduction!(LowRank);
