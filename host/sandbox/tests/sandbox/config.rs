//! How a config is checked, read and described.

use bucketline_core::DType;
use serde_json::{Value, json};

use crate::support::{MIB, SANDBOX, assert_mentions, builtin, builtin_plan, dense, invalid, load_builtin, model};

fn refused(config: Value) -> String {
    invalid(load_builtin("size-cap", config))
}

/// The first bucket closes on its second parameter only if the cap is exactly `bytes`.
#[track_caller]
fn assert_size(size: Value, bytes: usize) {
    let probe = model([bytes - 1, 1, 1].map(|bytes| dense(DType::U8, bytes)));
    assert_eq!(builtin_plan("size-cap", json!({ "cap_mb": size }), &probe), [vec![0, 1], vec![2]], "{size}");
}

#[test]
fn a_size_has_many_spellings() {
    for size in [json!(25), json!(25.0), json!("25"), json!("25MB"), json!("25 MiB"), json!(" 25 mb ")] {
        assert_size(size, 25 * MIB);
    }
    for size in ["25\u{a0}MiB", "25\u{2009}MB", "25\u{202f}MB\u{a0}", "25M", "+25", "25.", "025", "25600k"] {
        assert_size(json!(size), 25 * MIB);
    }
    assert_size(json!(".5G"), 512 * MIB);
    assert_size(json!("300 bytes"), 300);
    assert_size(json!("300B"), 300);
    assert_size(json!("1.5 KiB"), 1536);
    assert_size(json!("8GB"), 8 << 30);
}

#[test]
fn a_size_in_mib_is_read_exactly_and_rounded_down() {
    assert_size(json!(0.001), 1048);
    for bytes in 1..200 {
        assert_size(json!(bytes as f64 / MIB as f64), bytes);
    }
}

#[test]
fn a_bad_size_is_refused_with_its_key() {
    let texts = ["-1MB", "NaN", "inf MB", "25 parsecs", "1,5 MB", "1 024 KiB", "MB", ""].map(Value::from);
    for size in [json!(-1), json!(-0.5), json!(true)].into_iter().chain(texts) {
        assert_mentions(refused(json!({ "cap_mb": size })), &["`cap_mb`", "0 or more", "25MB"]);
    }
    assert_mentions(refused(json!({ "cap_mb_list": [1, -2] })), &["`cap_mb_list[1]`", "-2"]);
}

#[test]
fn an_unknown_key_is_refused_with_the_nearest_right_one_if_one_is_close() {
    for key in ["cap_md", "cap", "CAP-MB", "bucket_cap_mb"] {
        assert_mentions(refused(json!({ key: 1 })), &[&format!("`{key}` (did you mean `cap_mb`?)")]);
    }
    assert_mentions(refused(json!({ "first_cap": 1 })), &["did you mean `first_cap_mb`?"]);
    for key in ["remarks", "fraction", "x"] {
        assert_mentions(refused(json!({ key: 1 })), &[&format!("`{key}`; the keys are cap_mb, cap_mb_list, first")]);
    }
}

#[test]
fn a_config_must_be_an_object() {
    assert_mentions(refused(json!([25])), &["[25], which is not a JSON object", "{}"]);
}

#[test]
fn the_schema_describes_every_key() {
    let schema = SANDBOX.describe(&builtin("size-cap")).unwrap().config_schema;
    assert_eq!(schema["additionalProperties"], false);
    let keys = schema["properties"].as_object().unwrap();
    assert!(keys.keys().eq(["cap_mb", "cap_mb_list", "first_cap_mb"]));
    assert!(keys.values().all(|key| key["description"].is_string()));
    assert_eq!(keys["cap_mb_list"]["items"], json!({ "type": ["number", "string"], "minimum": 0 }));
}
