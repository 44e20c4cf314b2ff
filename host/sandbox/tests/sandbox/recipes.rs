//! Recipes, from the built-in policies and from a user's.

use bucketline_core::DType::{BF16, F16, F32, F64};
use bucketline_core::{Component, Fallback, Library, PolicyError, Recipe, SparseStrategy, Total};
use serde_json::{Value, json};

use crate::support::{
    CUSTOM_TOP_K, RECIPE, ROGUE, SANDBOX, assert_mentions, builtin, dense, faulted, invalid, mine, model, sparse,
};

/// For a float32, a sparse, a float16 and a float64 bucket.
fn recipes(component: &Component, config: Value) -> Result<Vec<Recipe>, PolicyError> {
    let model = model([sparse(F32, 8), dense(F32, 8), dense(F16, 8), dense(F32, 8), dense(F64, 8)]);
    SANDBOX.reducing(component, &config).unwrap().recipes(&model, &[vec![1, 3], vec![0], vec![2], vec![4]])
}

#[test]
fn mean_is_lossless_and_takes_no_keys() {
    assert_eq!(recipes(&builtin("mean"), json!({})).unwrap(), [Recipe::default(); 4]);
    assert_mentions(invalid(SANDBOX.reducing(&builtin("mean"), &json!({ "dtype": 1 }))), &["unknown key `dtype`"]);
}

#[test]
fn half_narrows_only_wide_dense_buckets() {
    for (config, wire) in [(json!({}), BF16), (json!({ "dtype": "float16" }), F16)] {
        let (narrow, plain) = (Recipe { wire: Some(wire), ..Recipe::default() }, Recipe::default());
        assert_eq!(recipes(&builtin("half"), config).unwrap(), [narrow, plain, plain, narrow]);
    }
    assert_mentions(invalid(SANDBOX.reducing(&builtin("half"), &json!({ "dtype": "int8" }))), &["`dtype`", "bfloat16"]);
}

#[test]
fn codecs_take_the_dense_buckets_and_name_their_fallback() {
    for (component, config, fallback) in [
        (mine(CUSTOM_TOP_K), json!({}), Fallback::Mean),
        (builtin("median"), json!({}), Fallback::Mean),
        (mine(ROGUE), json!({ "fallback": "sum" }), Fallback::Sum),
        (mine(ROGUE), json!({ "fallback": "raise" }), Fallback::Raise),
    ] {
        let custom = Recipe { custom: Some(fallback), ..Recipe::default() };
        assert_eq!(recipes(&component, config).unwrap(), [custom, Recipe::default(), custom, custom]);
    }
}

#[test]
fn every_field_reaches_the_host() {
    use SparseStrategy::{AllGather, ByOwner, Dense};
    for (name, strategy) in [("all-gather", AllGather), ("by-owner", ByOwner), ("dense", Dense)] {
        let config =
            json!({ "total": "sum", "wire": "float16", "accumulate_f32": false, "predivide": 3.5, "sparse": name });
        let sum = Recipe { total: Total::Sum, ..Recipe::default() };
        let dense = Recipe { wire: Some(F16), accumulate_f32: Some(false), predivide: 3.5, ..sum };
        assert_eq!(
            recipes(&mine(RECIPE), config).unwrap(),
            [dense, Recipe { sparse: Some(strategy), ..sum }, dense, dense]
        );
    }
}

#[test]
fn what_no_recipe_can_hold_is_a_fault() {
    assert_mentions(faulted(recipes(&mine(RECIPE), json!({ "wire": "int8" }))), &["wire type `int8`", "bfloat16"]);
    assert_mentions(faulted(recipes(&mine(RECIPE), json!({ "behaviour": "custom" }))), &["world custom-reduction"]);
}

#[test]
fn recipes_that_do_not_fit_are_left_for_the_reducer_to_judge() {
    assert_eq!(recipes(&mine(RECIPE), json!({ "behaviour": "too-few" })).unwrap().len(), 3);
    assert_eq!(recipes(&mine(RECIPE), json!({ "behaviour": "wire-on-sparse" })).unwrap()[1].wire, Some(BF16));
}

#[test]
fn a_refusal_is_not_a_fault() {
    let outcome = recipes(&mine(RECIPE), json!({ "behaviour": "refuse" }));
    assert!(matches!(outcome, Err(PolicyError::Refused(reason)) if reason == "told to refuse"));
    assert_mentions(faulted(recipes(&mine(RECIPE), json!({ "behaviour": "trap" }))), &["told to trap"]);
}
