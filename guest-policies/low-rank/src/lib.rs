//! The `low-rank` policy: PowerSGD (Vogels, Karimireddy and Jaggi, 2019), with one power iteration a step.

use bucketline_policy::{Bucket, Model, Recipe, Reduction, Rounding, Shape, Start, Step, Value, export_reduction};
use schemars::JsonSchema;
use serde::Deserialize;

/// Smaller tensors hold few of a model's bytes.
const FEWEST_VALUES: u64 = 1024;
/// The most columns that the host orthogonalises.
const HIGHEST_RANK: u64 = 256;
const FACTOR_BLOCK: u64 = 64;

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
        let shape = step.gradient().shape();
        let factor_values = (shape.rows + shape.columns) * self.rank;
        if shape.size() < FEWEST_VALUES.max(2 * factor_values) {
            return None;
        }
        let residual = step.residual();
        let last_right = step.shared_state("right", Shape::new(shape.columns, self.rank), Start::Noise);
        let wanted = step.gradient() + residual;

        let left = self.average(step, wanted.matmul(last_right)).mean.orthogonalize();
        let right = self.average(step, wanted.transpose().matmul(left));
        // Keeps the next left factor at the gradient's scale, where it would else have that scale's square.
        last_right.store(right.mean.orthogonalize());
        // Against the result, the residual would also collect this rank's differences from the others, without bound.
        // They would swamp a quantised factor, and stop cancelling when a rank skips a batch.
        residual.store(wanted - left.matmul(right.sent.transpose()));
        Some(left.matmul(right.mean.transpose()))
    }

    fn average<'step>(&self, step: &'step Step, factor: Value<'step>) -> Averaged<'step> {
        let Some(bits) = self.bits else { return Averaged { sent: factor, mean: step.mean(factor) } };
        // The columns differ widely in scale, so blocks run along them.
        let packed = factor.transpose().quantize(bits, FACTOR_BLOCK, Rounding::Nearest);
        Averaged { sent: packed.unpack().transpose(), mean: step.mean(packed).unpack().transpose() }
    }
}

struct Averaged<'step> {
    /// This rank's factor as the others got it.
    sent: Value<'step>,
    mean: Value<'step>,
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
