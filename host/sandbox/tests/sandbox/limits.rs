//! Each limit stops a guest that passes it, and leaves room for a large model.

use bucketline_core::Refusal;
use serde_json::json;

use crate::support::{
    ONE_EACH, assert_mentions, builtin_plan, fault, lengths, load, load_builtin, misfit, refusal, uniform,
};

#[test]
fn fuel_ends_an_endless_loop() {
    assert_mentions(fault(&mut misfit("loop")), &["fuel"]);
}

#[test]
fn memory_is_bounded() {
    assert_mentions(fault(&mut misfit("eat-memory")), &["256 MiB of memory"]);
}

#[test]
fn the_plan_is_bounded() {
    for behaviour in ["flood-plan", "flood-empty-buckets"] {
        assert_mentions(fault(&mut misfit(behaviour)), &["3 parameters", "1030 buckets or entries"]);
    }
}

#[test]
fn one_transfer_to_the_host_is_bounded() {
    assert_mentions(fault(&mut misfit("huge-bucket")), &["too much data"]);
}

#[test]
fn calls_to_the_host_are_bounded() {
    assert_mentions(fault(&mut misfit("flood-host-calls")), &["called the host more than"]);
}

#[test]
fn a_long_refusal_is_cut_between_characters() {
    assert_eq!(refusal(&mut misfit("refuse-at-length"), &uniform(1, 4)), "€".repeat(341) + "…");
}

#[test]
fn a_hundred_thousand_parameters_fit() {
    let model = uniform(100_000, 4096);
    for name in ["size-cap", "fine-grained", "by-name"] {
        for cap_mb in [0, 25] {
            assert!(builtin_plan(name, json!({ "cap_mb": cap_mb }), &model).concat().into_iter().eq(0..100_000));
        }
    }
}

#[test]
fn each_call_has_a_full_allowance() {
    // At three calls to the host for each parameter, these plans together make more than one may.
    let mut policy = load_builtin("size-cap", json!({})).unwrap();
    let model = uniform(100_000, 4);
    for _ in 0..35 {
        assert_eq!(lengths(&policy.plan(&model).unwrap()), [100_000]);
    }
}

const CORE_MODULE_SECTION: u8 = 1;
const CORE_INSTANCE_SECTION: u8 = 2;
const TABLE_SECTION: u8 = 4;
const MEMORY_SECTION: u8 = 5;
const FUNCREF: u8 = 0x70;

#[test]
fn memories_count_together() {
    // 2,048 pages, which is 128 MiB.
    let load = |instances| load_with_extra_module(MEMORY_SECTION, &[1, 0, 0x80, 0x10], instances);
    load(1).unwrap();
    assert_mentions(load(2).unwrap_err(), &["256 MiB of memory"]);
}

#[test]
fn tables_count_together() {
    // 65,536 elements.
    let load = |instances| load_with_extra_module(TABLE_SECTION, &[1, FUNCREF, 0, 0x80, 0x80, 4], instances);
    load(1).unwrap();
    assert_mentions(load(2).unwrap_err(), &["100000 table elements"]);
}

#[test]
fn core_instances_are_bounded() {
    assert_mentions(load_with_extra_module(TABLE_SECTION, &[0], 129).unwrap_err(), &["instance count"]);
}

/// Loads a sound policy that also instantiates a module of one section, which no Rust source can be made to do.
fn load_with_extra_module(id: u8, content: &[u8], instances: u8) -> Result<(), Refusal> {
    let section = |id: u8, content: &[u8]| [&[id, content.len() as u8], content].concat();
    let module = [b"\0asm\x01\0\0\0".as_slice(), &section(id, content)].concat();
    let instantiate = section(CORE_INSTANCE_SECTION, &[1, 0, count_core_modules(ONE_EACH), 0]);
    let component = [ONE_EACH, &section(CORE_MODULE_SECTION, &module), &instantiate.repeat(instances.into())].concat();
    load(&component, json!({})).map(drop)
}

fn count_core_modules(component: &[u8]) -> u8 {
    let mut count = 0;
    let mut rest = &component[8..];
    while let [id, after_id @ ..] = rest {
        let digits = 1 + after_id.iter().position(|byte| byte & 0x80 == 0).unwrap();
        let length = after_id[..digits].iter().rfold(0, |length, byte| (length << 7) | usize::from(byte & 0x7f));
        count += u8::from(*id == CORE_MODULE_SECTION);
        rest = &after_id[digits + length..];
    }
    count
}
