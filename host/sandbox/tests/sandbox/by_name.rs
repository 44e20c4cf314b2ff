//! The rule of `by-name`.

use bucketline_core::DType::{F16, F32};
use bucketline_core::ParameterFacts;
use serde_json::json;

use crate::support::{MIB, assert_mentions, builtin_plan, dense, invalid, load_builtin, model, sparse};

fn named(name: &str, mut facts: ParameterFacts) -> ParameterFacts {
    facts.parameter.name = name.into();
    facts
}

#[test]
fn the_first_group_wins_and_buckets_launch_as_they_complete() {
    let names = ["head.weight", "head.bias", "body.weight", "body.bias", "stem.weight"];
    let model = model(names.map(|name| named(name, dense(F32, MIB))));
    let config = json!({ "groups": [["*.bias"], ["head.*", "stem.*"]], "cap_mb": 1 });
    assert_eq!(builtin_plan("by-name", config, &model), [vec![2], vec![1, 3], vec![0, 4]]);
}

#[test]
fn a_group_is_split_by_kind_and_only_there_do_tables_share_a_bucket() {
    let model = model([
        named("in.a", sparse(F32, 4)),
        named("in.b", dense(F16, 4)),
        named("in.c", dense(F32, 4)),
        named("in.d", sparse(F32, 4)),
        sparse(F32, 4),
        sparse(F32, 4),
        dense(F32, 4),
        dense(F32, 4),
    ]);
    let plan = builtin_plan("by-name", json!({ "groups": [["in.*"]] }), &model);
    assert_eq!(plan, [vec![1], vec![2], vec![0, 3], vec![4], vec![5], vec![6, 7]]);
}

#[test]
fn a_pattern_must_fit_the_whole_name_and_an_empty_group_is_reported() {
    let model = model([named("größe.0.0.bias", dense(F32, 4))]);
    let fits = |pattern: &str| {
        let mut policy = load_builtin("by-name", json!({ "groups": [[pattern]] })).unwrap();
        policy.plan(&model).unwrap();
        !policy.take_log().iter().any(|line| line.text.contains("no parameter falls in groups[0]"))
    };
    for pattern in ["*", "größe.0.0.bias", "gr??e*", "*.0.bias", "**0*0**", "*bias*"] {
        assert!(fits(pattern), "{pattern}");
    }
    for pattern in ["", "größe", "bias", "*.0", "*bias?", "*0*0*0*"] {
        assert!(!fits(pattern), "{pattern}");
    }
}

#[test]
fn a_flat_list_is_refused() {
    assert_mentions(invalid(load_builtin("by-name", json!({ "groups": ["*"] }))), &["`groups[0]`", "sequence"]);
}
