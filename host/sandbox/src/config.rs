//! Checks a config before its policy sees it, so that a misspelt key gets the same answer in any language.

use serde_json::Value;

use crate::error::LoadError;
use crate::guest_log::printable;
use crate::spelling::did_you_mean;

/// Fails unless `config` is an object without a key that `schema` rules out. The values are the policy's to judge.
pub fn check(config: &Value, schema: &Value) -> Result<(), LoadError> {
    if !config.is_object() {
        return Err(LoadError::ConfigNotObject(printable(&config.to_string())));
    }
    check_keys(config, schema).map_err(|cause| LoadError::Config(printable(&cause)))
}

fn check_keys(config: &Value, schema: &Value) -> Result<(), String> {
    // These narrow what `items` and `additionalProperties` apply to.
    if ["prefixItems", "patternProperties"].iter().any(|keyword| schema.get(keyword).is_some()) {
        return Ok(());
    }
    match config {
        Value::Array(items) => items.iter().try_for_each(|item| check_keys(item, &schema["items"])),
        Value::Object(entries) => entries.iter().try_for_each(|(key, value)| {
            match (schema["properties"].get(key), &schema["additionalProperties"]) {
                (None, Value::Bool(false)) => Err(unknown_key(key, &schema["properties"])),
                (Some(inner), _) | (None, inner) => check_keys(value, inner),
            }
        }),
        _ => Ok(()),
    }
}

fn unknown_key(key: &str, properties: &Value) -> String {
    let known: Vec<&str> = properties.as_object().into_iter().flatten().map(|(name, _)| name.as_str()).collect();
    let key = printable(key);
    if known.is_empty() {
        return format!("unknown key `{key}`; remove it, as no keys are taken here");
    }
    format!("unknown key `{key}`{}; the keys are {}", did_you_mean(&key, known.iter().copied(), '`'), known.join(", "))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn keys_are_checked_at_any_depth_but_only_where_the_schema_rules_them_out() {
        let closed = json!({ "properties": { "cap": {} }, "additionalProperties": false });
        let schema = json!({ "properties": {
            "list": { "items": closed },
            "map": { "additionalProperties": closed },
            "pair": { "prefixItems": [true], "items": closed },
            "patterned": { "patternProperties": { "^c": {} }, "additionalProperties": false },
        } });
        let (right, wrong) = (json!({ "cap": 1 }), json!({ "cpa": 1 }));
        let allowed = json!({ "list": [right], "map": { "a": right }, "pair": [wrong], "patterned": wrong, "more": 1 });
        assert_eq!(check_keys(&allowed, &schema), Ok(()));
        for config in [json!({ "list": [right, wrong] }), json!({ "map": { "a": wrong } })] {
            let cause = check_keys(&config, &schema).unwrap_err();
            assert_eq!(cause, "unknown key `cpa` (did you mean `cap`?); the keys are cap");
        }
    }
}
