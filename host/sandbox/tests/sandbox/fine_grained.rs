//! The rule of `fine-grained`.

use bucketline_core::DType::{F16, F32};
use bucketline_core::ModelFacts;
use serde_json::json;

use crate::support::{MIB, builtin_plan, dense, lengths, model, sparse, uniform};

fn plan_at_256_bytes(model: &ModelFacts) -> Vec<Vec<usize>> {
    builtin_plan("fine-grained", json!({ "cap_mb": "256 B" }), model)
}

#[test]
fn a_rare_type_is_not_held_back() {
    assert_eq!(plan_at_256_bytes(&model([dense(F16, 128), dense(F32, 256), dense(F16, 128)])), [[0], [1], [2]]);
}

#[test]
fn buckets_that_close_together_launch_as_they_become_ready() {
    let parameters = model([dense(F16, 64), dense(F32, 64), dense(F16, 128), dense(F32, 64), dense(F32, 64)]);
    assert_eq!(plan_at_256_bytes(&parameters), [vec![1], vec![0, 2], vec![3, 4]]);
}

#[test]
fn each_sparse_parameter_is_alone_and_does_not_count() {
    let parameters = model([dense(F32, 128), sparse(F32, MIB), sparse(F32, 4), dense(F32, 128)]);
    assert_eq!(plan_at_256_bytes(&parameters), [vec![1], vec![2], vec![0, 3]]);
}

#[test]
fn the_default_cap_is_25_mib() {
    assert_eq!(lengths(&builtin_plan("fine-grained", json!({}), &uniform(60, MIB))), [25, 25, 10]);
}
