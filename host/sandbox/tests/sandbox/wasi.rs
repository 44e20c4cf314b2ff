//! A guest that imports WASI gets a still and empty world.

use bucketline_core::LogLevel::{Info, Warn};
use serde_json::json;

use crate::support::{WASI_USER, assert_mentions, fault, load, refusal, uniform};

#[test]
fn every_instance_sees_the_same_nothing() {
    let [one, other] =
        [(); 2].map(|()| refusal(&mut load(WASI_USER, json!({ "action": "look" })).unwrap(), &uniform(1, 4)));
    assert_eq!(one, other);
    assert_mentions(one, &["variables=0 arguments=0 folders=0 stdin=closed clocks=0,0 ", "bytes=5"]);
}

#[test]
fn printed_lines_reach_the_log() {
    let mut policy = load(WASI_USER, json!({ "action": "print" })).unwrap();
    assert_eq!(policy.plan(&uniform(1, 4)).unwrap(), [[0]]);
    let lines: Vec<_> = policy.take_log().into_iter().map(|line| (line.level, line.text)).collect();
    let long = "x".repeat(1024) + "…";
    assert_eq!(lines, [(Info, "one line".into()), (Warn, long), (Info, "unfinished \u{fffd}".into())]);
}

#[test]
fn sleeping_is_a_fault() {
    assert_mentions(
        fault(&mut load(WASI_USER, json!({ "action": "sleep" })).unwrap()),
        &["subscribe-duration", "cannot wait"],
    );
}

#[test]
fn handles_are_bounded() {
    assert_mentions(fault(&mut load(WASI_USER, json!({ "action": "leak" })).unwrap()), &["1024 streams"]);
}
