//! One test for each way in which a policy can fail to load.

use bucketline_sandbox::{BucketingPolicy, LoadError, MAX_COMPONENT_BYTES, builtin, builtin_names};
use serde_json::json;

use crate::support::{MISFIT, ONE_EACH, assert_mentions, load_builtin};

fn load(component: &[u8]) -> Result<BucketingPolicy, LoadError> {
    BucketingPolicy::load("mine", component, &json!({}))
}

/// A real component with a name replaced throughout, as if it had been built against another contract.
fn renamed(old: &str, new: &str) -> Vec<u8> {
    let mut component = ONE_EACH.to_vec();
    for (start, window) in ONE_EACH.windows(old.len()).enumerate() {
        if window == old.as_bytes() {
            component[start..][..old.len()].copy_from_slice(new.as_bytes());
        }
    }
    assert_ne!(component, ONE_EACH);
    component
}

#[test]
fn the_builtins_load_by_name() {
    assert!(builtin_names().eq(["size-cap", "fine-grained"]));
    for name in builtin_names() {
        load_builtin(name, json!({})).unwrap();
    }
    assert!(builtin("size_cap").is_none());
}

#[test]
fn too_large() {
    let error = load(&vec![0; MAX_COMPONENT_BYTES + 1]).unwrap_err();
    assert!(matches!(error, LoadError::TooLarge { .. }));
    assert_mentions(error, &["67108865 bytes", "64 MiB", "strip"]);
}

#[test]
fn not_wasm() {
    for bytes in [b"".as_slice(), b"(component)", b"\x7fELF\x02\x01\x01\0"] {
        assert!(matches!(load(bytes), Err(LoadError::NotWasm)));
    }
}

#[test]
fn core_module() {
    assert!(matches!(load(b"\0asm\x01\0\0\0"), Err(LoadError::CoreModule)));
}

#[test]
fn invalid() {
    for length in [4, 7, ONE_EACH.len() / 2] {
        assert!(matches!(load(&ONE_EACH[..length]), Err(LoadError::Invalid(_))));
    }
}

#[test]
fn other_world() {
    let error = load(&renamed("policy/planner", "policy/encoder")).unwrap_err();
    assert!(matches!(error, LoadError::OtherWorld { .. }));
    assert_mentions(error, &["does not export `bucketline:policy/planner`", "bucketline:policy/bucketing@1.0.0"]);
}

#[test]
fn other_version() {
    let error = load(&renamed("@1.0.0", "@2.0.0")).unwrap_err();
    assert!(matches!(error, LoadError::OtherVersion { .. }));
    assert_mentions(error, &["@2.0.0", "wit/1.0.0"]);
}

#[test]
fn a_later_minor_version_loads_if_it_uses_nothing_new() {
    load(&renamed("@1.0.0", "@1.7.0")).unwrap();
}

#[test]
fn mismatch() {
    let error = load(&renamed("parameter-count", "parameter-total")).unwrap_err();
    assert!(matches!(error, LoadError::Mismatch(_)));
    assert_mentions(error, &["parameter-total", "upgrade"]);
}

#[test]
fn forbidden_import() {
    let error = load(&renamed("bucketline:policy/log@1.0.0", "wasi:filesystem/types@0.2.0")).unwrap_err();
    assert!(matches!(error, LoadError::ForbiddenImport { .. }));
    assert_mentions(error, &["wasi:filesystem/types@0.2.0", "wasm32-unknown-unknown"]);
}

#[test]
fn config() {
    let error = load(MISFIT).unwrap_err();
    assert!(matches!(error, LoadError::Config(_)));
    assert_mentions(error, &["missing", "`behaviour`"]);
}

#[test]
fn fault() {
    let error = BucketingPolicy::load("m", MISFIT, &json!({ "behaviour": "eat-memory", "on_call": 0 })).unwrap_err();
    assert!(matches!(error, LoadError::Fault(_)));
    assert_mentions(error, &["while starting", "256 MiB"]);
}
