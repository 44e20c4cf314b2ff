//! One test for each way in which a policy can fail to load.

use bucketline_core::{Component, Library, MAX_COMPONENT_BYTES, Refusal};
use serde_json::json;

use crate::support::{MISFIT, ONE_EACH, SANDBOX, assert_mentions, builtin, invalid, load, mine};

#[track_caller]
fn assert_refused(bytes: &[u8], parts: &[&str]) {
    let text = invalid(SANDBOX.describe(&mine(bytes)));
    assert!(text.starts_with("the policy `mine` "), "{text}");
    assert_mentions(text, parts);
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
fn too_large() {
    let error = SANDBOX.upload("mine", vec![0; MAX_COMPONENT_BYTES + 1]).unwrap_err();
    assert!(matches!(error, Refusal::TooLarge(_)));
    assert_mentions(error, &["67108865 bytes", "64 MiB", "release mode"]);
}

#[test]
fn not_wasm() {
    // Compiled code is an ELF file.
    for bytes in [b"".as_slice(), b"(component)", b"\x7fELF\x02\x01\x01\0"] {
        assert_refused(bytes, &["not binary WebAssembly", "bucketline policy build"]);
    }
}

#[test]
fn core_module() {
    assert_refused(b"\0asm\x01\0\0\0", &["core WebAssembly module"]);
}

#[test]
fn damaged() {
    for length in [4, 7, ONE_EACH.len() / 2] {
        assert_refused(&ONE_EACH[..length], &["not a valid component"]);
    }
}

#[test]
fn wrong_hash_even_of_a_component_that_is_compiled_already() {
    let known = builtin("mean");
    SANDBOX.describe(&known).unwrap();
    let swapped = Component { bytes: ONE_EACH.into(), ..known };
    assert_mentions(invalid(SANDBOX.reducing(&swapped, &json!({}))), &["SHA-256", "send it again"]);
}

#[test]
fn no_world() {
    assert_refused(&renamed("policy/planner", "policy/encoder"), &["none of the worlds", "policy/encoder"]);
    assert_refused(b"\0asm\x0d\0\x01\0", &["exports nothing"]);
}

#[test]
fn wrong_world() {
    let (mean, config) = (builtin("mean"), json!({}));
    assert_mentions(
        invalid(SANDBOX.bucketing(&mean, &config)),
        &["`mean` is a reduction policy", "a bucketing policy"],
    );
    assert_mentions(invalid(SANDBOX.codec(&mean, &config)), &["a custom-reduction policy is needed"]);
    assert_mentions(invalid(SANDBOX.reducing(&mine(ONE_EACH), &config)), &["is a bucketing policy"]);
}

#[test]
fn other_version() {
    assert_refused(&renamed("@1.1.0", "@2.0.0"), &["@2.0.0", "wit/1.1.0"]);
}

#[test]
fn a_later_minor_version_loads_if_it_uses_nothing_new() {
    load(&renamed("@1.1.0", "@1.7.0"), json!({})).unwrap();
}

#[test]
fn mismatch() {
    assert_refused(&renamed("parameter-count", "parameter-total"), &["parameter-total", "upgrade"]);
    assert_refused(&renamed("configure", "configura"), &["lacks the function `configure`"]);
}

#[test]
fn forbidden_import() {
    let import = "wasi:sockets/network@0.2.10";
    assert_refused(&renamed("bucketline:policy/log@1.1.0", import), &[import, "wasm32-unknown-unknown", "--stub-wasi"]);
}

#[test]
fn config() {
    assert_mentions(invalid(load(MISFIT, json!({}))), &["refused its config", "missing", "`behaviour`"]);
}

#[test]
fn fault() {
    let outcome = load(MISFIT, json!({ "behaviour": "eat-memory", "on_call": 0 }));
    assert_mentions(invalid(outcome), &["while starting", "256 MiB"]);
}
