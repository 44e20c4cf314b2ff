//! A reduction policy whose config is its program, for tests of the host.

use bucketline_policy::{Bucket, Fallback, Model, Operation, Recipe, Reduction, export_reduction, log};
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
    /// The steps after which it is called again, and logs what the programs have reported.
    call_again_after: Option<u32>,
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

    fn log_reports(&self, model: &Model) {
        for GivenOperation { label, .. } in self.operations.iter().filter(|operation| operation.name == "report") {
            for parameter in model.parameters() {
                if let Some(mean) = parameter.reported(label) {
                    log::info(&format!("{} reported {label} = {mean}", parameter.name()));
                }
            }
        }
    }

    fn recipe(&self, bucket: &Bucket) -> Recipe {
        let dense = bucket.parameters().iter().filter(|parameter| !parameter.is_sparse());
        dense
            .fold(Recipe::mean(), |recipe, &parameter| recipe.program(parameter, self.operations()))
            .fallback(self.fallback)
    }
}

impl Reduction for Given {
    fn recipes(&mut self, model: &Model, buckets: &[Bucket]) -> Result<Vec<Recipe>, String> {
        self.log_reports(model);
        Ok(buckets.iter().map(|bucket| self.recipe(bucket)).collect())
    }

    fn call_again_after(&self) -> Option<u32> {
        self.call_again_after
    }
}

export_reduction!(Given);
