//! Adasum (Maleki and others, 2020), to show that a program can combine the ranks' gradients in a way of its own.

use std::ops::Range;

use bucketline_policy::{Bucket, Gathered, Model, Recipe, Reduction, Step, Value, export_reduction};

/// Adds orthogonal gradients and averages parallel ones, pair by pair in a tree over the ranks.
#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Adasum {}

fn combine<'step>(step: &'step Step, first: Value<'step>, second: Value<'step>) -> Value<'step> {
    let half_dot = (first * second).sum() / 2.0;
    // A gradient of zeros has a dot product of 0 too, and must not make that 0 / 0.
    let tiny = step.constant(f32::MIN_POSITIVE.into());
    let shrunk = |part: Value<'step>| part * (1.0 - half_dot / (part * part).sum().maximum(tiny));
    shrunk(first) + shrunk(second)
}

/// Each part is unpacked only when it is needed, so that few are held at once.
fn tree<'step>(step: &'step Step, gathered: Gathered<'step>, ranks: Range<u32>) -> Value<'step> {
    if ranks.len() == 1 {
        return gathered.part(ranks.start);
    }
    let middle = (ranks.start + ranks.end).div_ceil(2);
    combine(step, tree(step, gathered, ranks.start..middle), tree(step, gathered, middle..ranks.end))
}

fn program(step: &Step, ranks: u32) -> Value<'_> {
    tree(step, step.gather(step.gradient().cast("float32")), 0..ranks)
}

impl Reduction for Adasum {
    fn recipes(&mut self, model: &Model, buckets: &[Bucket]) -> Result<Vec<Recipe>, String> {
        let recipe = |bucket| Recipe::programs(bucket, |_, step| Some(program(step, model.ranks())));
        Ok(buckets.iter().map(recipe).collect())
    }
}

export_reduction!(Adasum);
