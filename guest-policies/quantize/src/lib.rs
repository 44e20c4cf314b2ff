//! The `quantize` policy.

use bucketline_policy::{Bucket, Model, Recipe, Reduction, Rounding, Step, Value, export_reduction};
use schemars::JsonSchema;
use serde::Deserialize;

/// Smaller tensors, such as biases and norms, hold few of a model's bytes.
const FEWEST_VALUES: u64 = 1024;
/// From this width, rounding costs too little loss to be worth a residual's memory.
const BITS_WITHOUT_FEEDBACK: u32 = 4;

/// The mean, with each value sent in a few bits. It loses precision.
#[derive(Deserialize, JsonSchema)]
struct Quantize {
    /// The bits a value, from 2 to 8. Below 4, a rank adds what it rounded off to its next gradient.
    #[serde(default = "default_bits")]
    #[schemars(range(min = 2, max = 8))]
    bits: u32,
}

fn default_bits() -> u32 {
    8
}

impl Quantize {
    fn program<'step>(&self, step: &'step Step) -> Option<Value<'step>> {
        let gradient = step.gradient();
        if gradient.shape().size() < FEWEST_VALUES {
            return None;
        }
        // With few levels, one large value must not set the scale of many others.
        let block = if self.bits >= 6 { 256 } else { 64 };
        let residual = (self.bits < BITS_WITHOUT_FEEDBACK).then(|| step.residual());
        let wanted = residual.map_or(gradient, |residual| gradient + residual);
        let sent = wanted.quantize(self.bits, block, Rounding::Nearest);
        if let Some(residual) = residual {
            // Against the mean, it would also collect this rank's differences from the others, and grow without bound.
            residual.store(wanted - sent.unpack());
        }
        Some(step.mean(sent).unpack())
    }
}

impl Reduction for Quantize {
    fn start(&mut self) -> Result<(), String> {
        if (2..=8).contains(&self.bits) { Ok(()) } else { Err("`bits`: give a whole number from 2 to 8".into()) }
    }

    fn recipes(&mut self, _: &Model, buckets: &[Bucket]) -> Result<Vec<Recipe>, String> {
        Ok(buckets.iter().map(|bucket| Recipe::programs(bucket, |_, step| self.program(step))).collect())
    }
}

export_reduction!(Quantize);

#[cfg(test)]
mod tests {
    use bucketline_policy::Program;

    use super::Quantize;

    fn program(bits: u32, dimensions: &[u64]) -> Option<String> {
        Program::record(dimensions, |step| Quantize { bits }.program(step)).map(|program| program.to_string())
    }

    #[test]
    fn only_the_narrowest_widths_keep_a_residual() {
        let widths = (2..=8).filter(|&bits| program(bits, &[32, 32]).unwrap().contains("residual"));
        assert_eq!(widths.collect::<Vec<_>>(), [2, 3]);
    }

    #[test]
    fn a_small_tensor_gets_no_program() {
        assert_eq!(program(8, &[1023]), None);
    }
}
