//! Models and policies for the tests.

use bucketline_reducer::{Bucketing, DType, Device, Layout, ModelFacts, Parameter, ParameterFacts, PolicyError};
use bucketline_sandbox::{BucketingPolicy, LoadError, builtin};
use serde_json::{Value, json};

pub const MIB: usize = 1 << 20;
pub const MISFIT: &[u8] = include_bytes!("../../../../guest-policies/dist/testing/misfit.wasm");
pub const ONE_EACH: &[u8] = include_bytes!("../../../../guest-policies/dist/testing/one-each.wasm");

pub fn dense(dtype: DType, bytes: usize) -> ParameterFacts {
    let shape = vec![bytes / dtype.size()];
    let parameter =
        Parameter { name: "weight".into(), shape, dtype, device: Device::Cpu, layout: Layout::Dense, trainable: true };
    ParameterFacts { parameter, arrival_us: None }
}

pub fn sparse(dtype: DType, bytes: usize) -> ParameterFacts {
    let mut facts = dense(dtype, bytes);
    facts.parameter.layout = Layout::Sparse;
    facts
}

pub fn model(parameters: impl IntoIterator<Item = ParameterFacts>) -> ModelFacts {
    ModelFacts { parameters: parameters.into_iter().collect(), ranks: 2, hosts: 1 }
}

/// A model of `count` dense float32 parameters of `bytes` each.
pub fn uniform(count: usize, bytes: usize) -> ModelFacts {
    model(vec![dense(DType::F32, bytes); count])
}

pub fn load_builtin(name: &str, config: Value) -> Result<BucketingPolicy, LoadError> {
    BucketingPolicy::load(name, builtin(name).unwrap(), &config)
}

pub fn builtin_plan(name: &str, config: Value, model: &ModelFacts) -> Vec<Vec<usize>> {
    load_builtin(name, config).unwrap().plan(model).unwrap()
}

pub fn lengths(plan: &[Vec<usize>]) -> Vec<usize> {
    plan.iter().map(Vec::len).collect()
}

pub fn misfit(behaviour: &str) -> BucketingPolicy {
    BucketingPolicy::load(behaviour, MISFIT, &json!({ "behaviour": behaviour })).unwrap()
}

pub fn fault(policy: &mut BucketingPolicy) -> String {
    match policy.plan(&uniform(3, 4)) {
        Err(PolicyError::Fault(cause)) => cause,
        other => panic!("expected a fault, got {other:?}"),
    }
}

pub fn refusal(policy: &mut BucketingPolicy, model: &ModelFacts) -> String {
    match policy.plan(model) {
        Err(PolicyError::Refused(reason)) => reason,
        other => panic!("expected a refusal, got {other:?}"),
    }
}

#[track_caller]
pub fn assert_mentions(message: impl ToString, parts: &[&str]) {
    let message = message.to_string();
    for part in parts {
        assert!(message.contains(part), "{part:?} is not in {message:?}");
    }
}
