//! The rule of `size-cap`.

use bucketline_core::DType::{F16, F32};
use bucketline_core::ModelFacts;
use serde_json::{Value, json};

use crate::support::{MIB, builtin_plan, dense, lengths, model, sparse, uniform};

fn plan(config: Value, model: &ModelFacts) -> Vec<Vec<usize>> {
    builtin_plan("size-cap", config, model)
}

#[test]
fn the_default_caps_are_1_mib_and_then_25() {
    assert_eq!(lengths(&plan(json!({}), &uniform(60, MIB))), [1, 25, 25, 9]);
}

#[test]
fn a_given_cap_holds_for_the_first_bucket_too() {
    assert_eq!(lengths(&plan(json!({ "cap_mb": 25 }), &uniform(60, MIB))), [25, 25, 10]);
}

#[test]
fn the_first_cap_can_be_given() {
    assert_eq!(lengths(&plan(json!({ "first_cap_mb": 2, "cap_mb": 4 }), &uniform(11, MIB))), [2, 4, 4, 1]);
    assert_eq!(lengths(&plan(json!({ "first_cap_mb": 2 }), &uniform(30, MIB))), [2, 25, 3]);
}

#[test]
fn a_list_overrides_the_other_keys_and_its_last_cap_repeats() {
    assert_eq!(lengths(&plan(json!({ "cap_mb_list": [3, 1, 2], "cap_mb": 9 }), &uniform(9, MIB))), [3, 1, 2, 2, 1]);
    assert_eq!(lengths(&plan(json!({ "cap_mb_list": [], "cap_mb": 5 }), &uniform(9, MIB))), [5, 4]);
}

#[test]
fn each_type_takes_its_own_way_through_the_caps() {
    let alternating = model([F32, F16, F32, F16, F32, F16].map(|dtype| dense(dtype, MIB)));
    assert_eq!(plan(json!({ "cap_mb_list": [1, 2] }), &alternating), [vec![0], vec![1], vec![2, 4], vec![3, 5]]);
}

#[test]
fn a_rare_type_waits_and_buckets_launch_as_they_close() {
    let abc = model([dense(F16, 128), dense(F32, 256), dense(F16, 128)]);
    assert_eq!(plan(json!({ "cap_mb": "256 B" }), &abc), [vec![1], vec![0, 2]]);
}

#[test]
fn the_parameter_that_passes_the_cap_stays_in_the_bucket() {
    let parameters = model([dense(F32, 4), dense(F32, 9 * MIB), dense(F32, 4)]);
    assert_eq!(plan(json!({ "cap_mb": 1 }), &parameters), [vec![0, 1], vec![2]]);
}

#[test]
fn each_sparse_parameter_is_alone() {
    let parameters = model([dense(F32, 4), sparse(F32, 4), sparse(F32, 4), dense(F32, 4)]);
    assert_eq!(plan(json!({}), &parameters), [vec![1], vec![2], vec![0, 3]]);
}

#[test]
fn a_cap_of_zero_parts_even_empty_parameters() {
    assert_eq!(plan(json!({ "cap_mb": 0 }), &uniform(2, 0)), [[0], [1]]);
}

#[test]
fn a_model_without_parameters_has_no_buckets() {
    assert!(plan(json!({}), &model([])).is_empty());
}
