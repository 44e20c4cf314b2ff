//! A reduction policy whose config is its program, for tests of the host.

use bucketline_policy::{Bucket, Fallback, Model, Operation, Recipe, Reduction, export_reduction};
use schemars::JsonSchema;
use serde::Deserialize;

/// Gives every dense parameter the same operations, unchecked.
#[derive(Deserialize, JsonSchema)]
struct Given {
    /// The program.
    operations: Vec<GivenOperation>,
    /// What a step falls back to if the program fails.
    #[serde(default)]
    fallback: Fallback,
}

#[derive(Clone, Deserialize, JsonSchema)]
struct GivenOperation {
    name: String,
    #[serde(default)]
    inputs: Vec<u32>,
    #[serde(default)]
    numbers: Vec<f64>,
    #[serde(default)]
    label: String,
}

impl Given {
    fn operations(&self) -> Vec<Operation> {
        let convert = |GivenOperation { name, inputs, numbers, label }| Operation { name, inputs, numbers, label };
        self.operations.iter().cloned().map(convert).collect()
    }

    fn recipe(&self, bucket: &Bucket) -> Recipe {
        let dense = bucket.parameters().iter().filter(|parameter| !parameter.is_sparse());
        dense
            .fold(Recipe::mean(), |recipe, &parameter| recipe.program(parameter, self.operations()))
            .fallback(self.fallback)
    }
}

impl Reduction for Given {
    fn recipes(&mut self, _: &Model, buckets: &[Bucket]) -> Result<Vec<Recipe>, String> {
        Ok(buckets.iter().map(|bucket| self.recipe(bucket)).collect())
    }
}

export_reduction!(Given);
