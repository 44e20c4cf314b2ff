//! Pins the public surface. A change that breaks this file breaks trainers: add to it, and change nothing in it.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bucketline::{
    Bucket, Element, Error, Group, LossScaler, LossScalerState, Plan, Policy, Reducer, ReducerBuilder, Step,
    isolate_compiler,
};
use half::{bf16, f16};
use serde::Serialize;
use serde::de::DeserializeOwned;

type Outcome<T = ()> = Result<T, Error>;

const _: fn() -> Outcome = isolate_compiler;

const _: fn(Duration) -> Outcome<Group> = Group::from_env;
const _: fn(&str, usize, usize, Duration) -> Outcome<Group> = Group::connect;
const _: fn(&Group) -> usize = Group::rank;
const _: fn(&Group) -> usize = Group::size;

const _: for<'a> fn(&'a Group) -> ReducerBuilder<'a> = Reducer::builder;
const _: for<'a> fn(&'a mut Reducer) -> Outcome<Step<'a>> = Reducer::step;
const _: for<'a> fn(&'a mut Reducer, &LossScaler) -> Outcome<Step<'a>> = Reducer::scaled_step;
const _: fn(&mut Reducer) = Reducer::note_skipped;
const _: fn(&mut Reducer, Policy) -> Outcome = Reducer::set_bucketing;
const _: fn(&mut Reducer, Policy) -> Outcome = Reducer::set_reduction;
const _: fn(&Reducer) -> Plan = Reducer::plan;
const _: fn(&Reducer) -> Option<&str> = Reducer::dashboard_url;
const _: fn(&Reducer) -> Option<&Path> = Reducer::record_path;

const _: fn() -> LossScaler = LossScaler::dynamic;
const _: fn(f32, f64, f64, u32) -> Outcome<LossScaler> = LossScaler::dynamic_with;
const _: fn(f32) -> Outcome<LossScaler> = LossScaler::fixed;
const _: fn(LossScalerState) -> Outcome<LossScaler> = LossScaler::from_state;
const _: fn(&LossScaler) -> LossScalerState = LossScaler::state;
const _: fn(&LossScaler) -> f32 = LossScaler::scale;
const _: fn(&mut LossScaler, &Group) -> Outcome<bool> = LossScaler::update;

const _: fn(Plan) -> (u64, String, String, Vec<Bucket>) =
    |Plan { version, bucketing, reduction, buckets, .. }| (version, bucketing, reduction, buckets);
const _: fn(Bucket) -> (Vec<String>, u64) = |Bucket { parameters, bytes, .. }| (parameters, bytes);
const _: fn(Error) -> bool = |error| {
    matches!(error, Error::Invalid { .. } | Error::Group { .. } | Error::Policy { .. } | Error::Abandoned { .. })
};

fn generic<'a, T: Element, P: Into<PathBuf>, V: Serialize>(_: &'a Group) {
    type Builder<'a> = ReducerBuilder<'a>;

    let _: fn(&Group, &mut [T]) -> Outcome = Group::broadcast::<T>;

    let _: fn(Builder<'a>, &str, &[usize]) -> Builder<'a> = ReducerBuilder::dense::<T>;
    let _: fn(Builder<'a>, &str, &[usize]) -> Builder<'a> = ReducerBuilder::sparse::<T>;
    let _: fn(Builder<'a>, &str) -> Builder<'a> = ReducerBuilder::name;
    let _: fn(Builder<'a>, Policy) -> Builder<'a> = ReducerBuilder::bucketing;
    let _: fn(Builder<'a>, Policy) -> Builder<'a> = ReducerBuilder::reduction;
    let _: fn(Builder<'a>, &str) -> Builder<'a> = ReducerBuilder::dashboard;
    let _: fn(Builder<'a>, P) -> Builder<'a> = ReducerBuilder::record;
    let _: fn(Builder<'a>) -> Outcome<Reducer> = ReducerBuilder::build;

    let _: fn(&mut Step<'a>, &str, &'a mut [T]) -> Outcome = Step::dense::<T>;
    let _: fn(&mut Step<'a>, &str, &'a mut Vec<i64>, &'a mut Vec<T>) -> Outcome = Step::sparse::<T>;
    let _: fn(&mut Step<'a>, &str, &'a mut Option<Vec<T>>) -> Outcome = Step::unused::<T>;
    let _: fn(Step<'a>) -> Outcome = Step::finish;

    let _: fn(P) -> Policy = Policy::new;
    let _: fn(Policy, &str, V) -> Policy = Policy::with;
}

const _: [fn(&Group); 4] =
    [generic::<f32, &str, u8>, generic::<f64, &str, u8>, generic::<f16, &str, u8>, generic::<bf16, &str, u8>];

fn unscaling<T: Element>() {
    let _: fn(&mut LossScaler, &mut [T]) = LossScaler::unscale::<T>;
    let _: fn(&mut LossScaler, &[i64], &mut [T]) -> Outcome = LossScaler::unscale_sparse::<T>;
}

const _: [fn(); 3] = [unscaling::<f32>, unscaling::<f64>, unscaling::<bf16>];

const _: () = {
    const fn movable<T: Debug + Send>() {}
    const fn shareable<T: Debug + Send + Sync>() {}
    const fn value<T: Debug + Send + Sync + Clone>() {}
    const fn record<T: Debug + Send + Sync + Clone + PartialEq>() {}
    const fn saved<T: Serialize + DeserializeOwned>() {}
    const fn error<T: std::error::Error + 'static>() {}

    movable::<(Reducer, Step<'_>)>();
    shareable::<(Group, ReducerBuilder<'_>)>();
    value::<(Policy, LossScaler, Error)>();
    record::<(Plan, Bucket, LossScalerState)>();
    saved::<LossScalerState>();
    error::<Error>();
};

fn sources(folder: &Path) -> String {
    let read = |path: PathBuf| if path.is_dir() { sources(&path) } else { fs::read_to_string(path).unwrap() };
    fs::read_dir(folder).unwrap().map(|entry| read(entry.unwrap().path())).collect()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|letter: char| !letter.is_alphanumeric() && letter != '_').filter(|word| !word.is_empty())
}

#[test]
fn nothing_is_public_that_is_not_pinned_here() {
    let pinned = include_str!("surface.rs");
    let root = include_str!("../../src/lib.rs").replace("pub mod adapter", "mod adapter");
    assert!(root.lines().all(|line| !line.starts_with("pub ") || line.starts_with("pub use ")));
    let paths = root.split("\npub use ").skip(1).filter_map(|rest| rest.split(';').next()?.rsplit("::").next());
    let exported: BTreeSet<_> = paths.flat_map(words).collect();
    let imported = pinned.split("use bucketline::").nth(1).and_then(|rest| rest.split(';').next()).unwrap();
    assert_eq!(exported, words(imported).collect());

    let source = sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
    let mut methods = 0;
    for block in source.split("\nimpl").skip(1).filter_map(|rest| rest.split("\n}").next()) {
        let Some(owner) = words(block.lines().next().unwrap()).find(|word| exported.contains(word)) else { continue };
        for method in block.split("\n    pub fn ").skip(1).filter_map(|rest| words(rest).next()) {
            let is_pinned = [";", "::<T>;"].iter().any(|end| pinned.contains(&format!("= {owner}::{method}{end}")));
            assert!(is_pinned, "{owner}::{method} is public, but not pinned");
            methods += 1;
        }
    }
    assert!(methods > 0);
}
