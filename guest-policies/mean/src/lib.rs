//! The `mean` policy. Every job compiles it, so it does without the SDK and its JSON parser.
#![allow(unsafe_code, reason = "the generated bindings need it")]

mod bindings {
    wit_bindgen::generate!({ path: "../../wit/1.1.0", world: "reduction" });
}

use bindings::exports::bucketline::policy::configuration;
use bindings::exports::bucketline::policy::reducer::{self, Buckets, Model, RecipeBuilder};

const SCHEMA: &str = r#"{
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "title": "Mean",
    "description": "The lossless mean over the ranks.",
    "type": "object",
    "additionalProperties": false
}"#;

struct Mean;

impl configuration::Guest for Mean {
    fn schema() -> String {
        SCHEMA.into()
    }

    fn configure(_: String) -> Result<(), String> {
        Ok(())
    }
}

impl reducer::Guest for Mean {
    fn write_recipes(_: &Model, buckets: &Buckets, out: &RecipeBuilder) -> Result<(), String> {
        (0..buckets.count()).for_each(|_| out.add_recipe());
        Ok(())
    }
}

bindings::export!(Mean with_types_in bindings);
