//! Reads a policy's config, and describes it.

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// The JSON Schema of `T`, in which no struct admits unknown keys, so that the host refuses them.
pub fn schema<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::draft2020_12().with(|settings| settings.inline_subschemas = true);
    let mut schema = settings.into_generator().into_root_schema_for::<T>().to_value();
    close_structs(&mut schema);
    schema
}

/// Reads a config. An error names the key at fault.
pub fn parse<T: DeserializeOwned>(json: &str) -> Result<T, String> {
    let config: Value = serde_json::from_str(json).map_err(|error| error.to_string())?;
    serde_path_to_error::deserialize(&config).map_err(|error| match error.path().iter().next() {
        Some(_) => format!("`{}`: {}", error.path(), error.inner()),
        None => error.inner().to_string(),
    })
}

fn close_structs(schema: &mut Value) {
    let Value::Object(schema) = schema else { return };
    // A flattened enum lists its keys in its alternatives, not in `properties`.
    let lists_all_keys = !["oneOf", "anyOf", "allOf"].iter().any(|&keyword| schema.contains_key(keyword));
    let is_object = schema.contains_key("properties") || schema.get("type").is_some_and(|name| name == "object");
    if is_object && lists_all_keys && !schema.contains_key("additionalProperties") {
        schema.insert("additionalProperties".into(), false.into());
    }
    for (keyword, inner) in schema {
        match (keyword.as_str(), inner) {
            ("properties", Value::Object(fields)) => fields.values_mut().for_each(close_structs),
            ("items" | "additionalProperties", inner) => close_structs(inner),
            _ => {}
        }
    }
}
