//! A reduction policy whose config is its recipe, for tests of the host.

use bucketline_policy::{Bucket, Fallback, Model, Recipe, Reduction, SparseStrategy, Total, export_reduction};
use schemars::JsonSchema;
use serde::Deserialize;

/// Gives every bucket the keys that fit it, unless told to misbehave.
#[derive(Deserialize, JsonSchema)]
struct Given {
    /// For all buckets.
    #[serde(default)]
    total: Total,
    /// For dense buckets.
    wire: Option<String>,
    /// For dense buckets.
    accumulate_f32: Option<bool>,
    /// For dense buckets.
    predivide: Option<f64>,
    /// For sparse buckets.
    sparse: Option<SparseStrategy>,
    /// How it misbehaves.
    behaviour: Option<Behaviour>,
    /// The one call to an instance in which it does so: 0 is the config, 1 the first after it. By default, all but 0.
    on_call: Option<u32>,
    #[serde(skip)]
    calls: u32,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
enum Behaviour {
    Trap,
    Refuse,
    TooFew,
    WireOnSparse,
    Custom,
}

impl Given {
    fn recipe(&self, bucket: &Bucket) -> Recipe {
        let recipe = Recipe::mean().total(self.total);
        if bucket.is_sparse() {
            return self.sparse.into_iter().fold(recipe, Recipe::sparse);
        }
        let recipe = self.wire.as_deref().into_iter().fold(recipe, Recipe::wire);
        let recipe = self.accumulate_f32.into_iter().fold(recipe, Recipe::accumulate_f32);
        self.predivide.into_iter().fold(recipe, Recipe::predivide)
    }

    fn misbehave(&self, buckets: &[Bucket], recipes: &mut Vec<Recipe>) -> Result<(), String> {
        match self.behaviour {
            None => {}
            Some(Behaviour::Trap) => panic!("told to trap"),
            Some(Behaviour::Refuse) => return Err("told to refuse".into()),
            Some(Behaviour::TooFew) => _ = recipes.pop(),
            Some(Behaviour::WireOnSparse) => {
                for (recipe, _) in recipes.iter_mut().zip(buckets).filter(|(_, bucket)| bucket.is_sparse()) {
                    *recipe = Recipe::mean().wire("bfloat16");
                }
            }
            Some(Behaviour::Custom) => recipes.fill(Recipe::custom(Fallback::Mean)),
        }
        Ok(())
    }
}

impl Reduction for Given {
    fn start(&mut self) -> Result<(), String> {
        if self.on_call == Some(0) { self.misbehave(&[], &mut Vec::new()) } else { Ok(()) }
    }

    fn recipes(&mut self, _: &Model, buckets: &[Bucket]) -> Result<Vec<Recipe>, String> {
        self.calls += 1;
        let mut recipes = buckets.iter().map(|bucket| self.recipe(bucket)).collect();
        if self.on_call.is_none_or(|call| call == self.calls) {
            self.misbehave(buckets, &mut recipes)?;
        }
        Ok(recipes)
    }
}

export_reduction!(Given);
