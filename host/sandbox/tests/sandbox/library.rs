//! Listing, uploading and finding.

use bucketline_core::World::{Bucketing, CustomReduction, Reduction};
use bucketline_core::{Library, Refusal};
use bucketline_sandbox::{Options, Sandbox, component};

use crate::support::{SANDBOX, assert_mentions, builtin, invalid, variant};

#[test]
fn the_builtins_are_listed_with_their_worlds_and_schemas() {
    let list = SANDBOX.list().unwrap();
    let worlds: Vec<_> = list.iter().map(|info| (info.name.as_str(), info.world)).collect();
    let bucketing = ["auto", "size-cap", "fine-grained", "by-name"].map(|name| (name, Bucketing));
    let reduction = ["mean", "half", "adaptive", "quantize", "low-rank", "top-k"].map(|name| (name, Reduction));
    assert_eq!(worlds, [&bucketing[..], &reduction, &[("median", CustomReduction)]].concat());
    for info in &list {
        assert!(info.builtin && info.config_schema["description"].is_string(), "{info:?}");
        assert_eq!(info.config_schema["additionalProperties"], false);
    }
}

#[test]
fn the_hash_is_sha_256() {
    assert_eq!(component("", b"abc".into()).sha256, "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
}

#[test]
fn an_upload_replaces_its_namesake_which_can_still_be_found() {
    let sandbox = Sandbox::new(Options::default());
    let upload = |number| sandbox.upload("mine", variant(&builtin("mean").bytes, number)).unwrap();
    let (first, second) = (upload(1), upload(2));
    assert!(!first.builtin);
    invalid(sandbox.upload("mine", b"junk".into()));
    assert_eq!(sandbox.find("mine", None).unwrap().sha256, second.sha256);
    assert_eq!(*sandbox.find("mine", Some(&first.sha256)).unwrap().bytes, variant(&builtin("mean").bytes, 1));
    assert!(matches!(sandbox.find("mine", Some("00")), Err(Refusal::Unknown(text)) if text.contains(&second.sha256)));

    upload(1);
    let uploads: Vec<_> = sandbox.list().unwrap().into_iter().filter(|info| !info.builtin).collect();
    assert!(uploads.iter().map(|info| &info.sha256).eq([&first.sha256]));
}

#[test]
fn an_unknown_name_suggests_the_nearest_if_one_is_close() {
    let unknown = |name| match SANDBOX.find(name, None) {
        Err(Refusal::Unknown(text)) => text,
        _ => panic!("expected {name} to be unknown"),
    };
    for (name, nearest) in [("topk", "top-k"), ("SIZE_CAP", "size-cap"), ("maen", "mean"), ("fine", "fine-grained")] {
        assert_mentions(unknown(name), &[&format!("no policy `{name}` (did you mean `{nearest}`?)")]);
    }
    for name in ["mine", "sum", "powersgd", "a", ""] {
        assert_mentions(unknown(name), &[&format!("no policy `{name}`; the built-in ones are auto, size-cap")]);
    }
}

#[test]
fn a_name_must_be_plain_and_not_built_in() {
    let upload = |name: &str| SANDBOX.upload(name, builtin("mean").bytes.to_vec());
    for name in ["", "..", "a/b", "a b", "größe", "a\n", &"a".repeat(65)] {
        assert_mentions(invalid(upload(name)), &["cannot name a policy", "1 to 64"]);
    }
    assert!(matches!(upload("mean"), Err(Refusal::Conflict(text)) if text.contains("another name")));
}

#[test]
fn the_number_of_uploads_is_bounded() {
    let (sandbox, bytes) = (Sandbox::new(Options::default()), builtin("mean").bytes);
    let upload = |number| sandbox.upload(&format!("mine-{number}"), bytes.to_vec());
    (0..1024).for_each(|number| _ = upload(number).unwrap());
    assert!(matches!(upload(1024), Err(Refusal::TooLarge(text)) if text.contains("1024 uploads")));
    upload(0).unwrap();
}
