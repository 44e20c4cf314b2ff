//! Models and policies for the tests.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use bucketline_core::{
    Bucketing, Chunk, Codec, Component, DType, Device, Encoding, Layout, Library, ModelFacts, Parameter,
    ParameterFacts, PolicyError, Refusal, Span,
};
use bucketline_sandbox::{Options, Sandbox, component};
use serde_json::{Value, json};

pub const MIB: usize = 1 << 20;
pub const CUSTOM_TOP_K: &[u8] = include_bytes!("../../../../guest-policies/dist/testing/custom-top-k.wasm");
pub const MISFIT: &[u8] = include_bytes!("../../../../guest-policies/dist/testing/misfit.wasm");
pub const ONE_EACH: &[u8] = include_bytes!("../../../../guest-policies/dist/testing/one-each.wasm");
pub const RECIPE: &[u8] = include_bytes!("../../../../guest-policies/dist/testing/recipe.wasm");
pub const ROGUE: &[u8] = include_bytes!("../../../../guest-policies/dist/testing/rogue.wasm");
pub const WASI_USER: &[u8] = include_bytes!("../../../../guest-policies/dist/testing/wasi-user.wasm");

/// Shared, so that each component is compiled about once.
pub static SANDBOX: LazyLock<Sandbox> = LazyLock::new(|| Sandbox::new(Options::default()));

pub fn dense(dtype: DType, bytes: usize) -> ParameterFacts {
    let shape = vec![bytes / dtype.size()];
    let parameter =
        Parameter { name: "weight".into(), shape, dtype, device: Device::Cpu, layout: Layout::Dense, trainable: true };
    ParameterFacts { parameter, arrival_us: None, usage: None, bucket: None, reported: Vec::new() }
}

pub fn sparse(dtype: DType, bytes: usize) -> ParameterFacts {
    let mut facts = dense(dtype, bytes);
    facts.parameter.layout = Layout::Sparse;
    facts
}

pub fn model(parameters: impl IntoIterator<Item = ParameterFacts>) -> ModelFacts {
    ModelFacts { parameters: parameters.into_iter().collect(), ranks: 2, hosts: 1, timed_steps: Vec::new() }
}

/// A model of `count` dense float32 parameters of `bytes` each.
pub fn uniform(count: usize, bytes: usize) -> ModelFacts {
    model(vec![dense(DType::F32, bytes); count])
}

/// An empty folder for one test.
pub fn scratch(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("sandbox").join(name);
    _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(&folder).unwrap();
    folder
}

pub fn builtin(name: &str) -> Component {
    SANDBOX.find(name, None).unwrap()
}

pub fn mine(bytes: &[u8]) -> Component {
    component("mine", bytes.into())
}

/// `bytes` with a custom section more, which changes the hash and nothing else.
pub fn variant(bytes: &[u8], number: u32) -> Vec<u8> {
    [bytes, &[0, 6, 1, b'v'], &number.to_le_bytes()].concat()
}

pub fn load(bytes: &[u8], config: Value) -> Result<Box<dyn Bucketing>, Refusal> {
    SANDBOX.bucketing(&mine(bytes), &config)
}

pub fn load_builtin(name: &str, config: Value) -> Result<Box<dyn Bucketing>, Refusal> {
    SANDBOX.bucketing(&builtin(name), &config)
}

pub fn builtin_plan(name: &str, config: Value, model: &ModelFacts) -> Vec<Vec<usize>> {
    load_builtin(name, config).unwrap().plan(model).unwrap()
}

pub fn lengths(plan: &[Vec<usize>]) -> Vec<usize> {
    plan.iter().map(Vec::len).collect()
}

pub fn misfit(behaviour: &str) -> Box<dyn Bucketing> {
    load(MISFIT, json!({ "behaviour": behaviour })).unwrap()
}

pub fn rogue(config: Value) -> Box<dyn Codec> {
    SANDBOX.codec(&mine(ROGUE), &config).unwrap()
}

pub fn chunk(len: usize) -> Chunk<'static> {
    Chunk { step: 0, spans: Vec::leak(vec![Span { parameter: "weight", offset: 0, len }]), len }
}

/// As `rank`, with no loss scale and no state.
pub fn encode(codec: &mut dyn Codec, chunk: Chunk, rank: usize, values: &[f32]) -> Result<Vec<u8>, PolicyError> {
    codec.encode(chunk, Encoding { rank, values, loss_scale: None, state: &mut vec![0.0; values.len()] })
}

/// Encodes each rank's values, and combines them.
pub fn reduce(codec: &mut dyn Codec, ranks: &[Vec<f32>]) -> Result<Vec<f32>, PolicyError> {
    let chunk = chunk(ranks[0].len());
    let parts = ranks.iter().enumerate().map(|(rank, values)| encode(codec, chunk, rank, values));
    let parts = parts.collect::<Result<Vec<_>, _>>()?;
    let mut result = vec![f32::NAN; chunk.len];
    codec.combine(chunk, &parts.iter().map(Vec::as_slice).collect::<Vec<_>>(), &mut result).map(|()| result)
}

/// Seeded, between -1 and 1.
pub fn noise(seed: u64, len: usize) -> Vec<f32> {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 32) as i32 as f32 / i32::MAX as f32
    };
    std::iter::repeat_with(next).take(len).collect()
}

#[track_caller]
pub fn invalid<T>(outcome: Result<T, Refusal>) -> String {
    match outcome.map(drop) {
        Err(Refusal::Invalid(text)) => text,
        other => panic!("expected it to be invalid, got {other:?}"),
    }
}

#[track_caller]
pub fn faulted<T>(outcome: Result<T, PolicyError>) -> String {
    match outcome.map(drop) {
        Err(PolicyError::Fault(cause)) => cause,
        other => panic!("expected a fault, got {other:?}"),
    }
}

pub fn fault(policy: &mut Box<dyn Bucketing>) -> String {
    faulted(policy.plan(&uniform(3, 4)))
}

pub fn refusal(policy: &mut Box<dyn Bucketing>, model: &ModelFacts) -> String {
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
