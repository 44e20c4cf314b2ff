//! The sandbox holds against a custom reduction.

use bucketline_core::{Chunk, MAX_CHUNK_VALUES, PolicyError, Span};
use serde_json::json;

use crate::support::{assert_mentions, chunk, encode, faulted, noise, reduce, rogue};

#[test]
fn each_misdeed_is_a_fault_that_names_it() {
    for (behaviour, in_encode, in_combine) in [
        ("trap", "told to trap", "told to trap"),
        ("loop", "fuel", "fuel"),
        ("eat-memory", "256 MiB", "256 MiB"),
        ("huge-result", "4129 bytes for 2 values", "too much data"),
        ("wrong-length", "state of 1 numbers for 2", "3 values for a chunk of 2"),
    ] {
        for (call, cause) in [("encode", in_encode), ("combine", in_combine)] {
            let mut codec = rogue(json!({ "behaviour": behaviour, "in": call }));
            assert_mentions(faulted(reduce(&mut *codec, &[vec![1.0, 2.0]])), &[cause]);
        }
    }
}

#[test]
fn a_refusal_is_not_a_fault() {
    for call in ["encode", "combine"] {
        let outcome = reduce(&mut *rogue(json!({ "behaviour": "refuse", "in": call })), &[vec![1.0]]);
        assert!(matches!(outcome, Err(PolicyError::Refused(reason)) if reason == "told to refuse"));
    }
}

#[test]
fn a_fault_ends_with_the_names_of_the_guests_functions() {
    for behaviour in ["trap", "loop", "eat-memory"] {
        let cause = faulted(reduce(&mut *rogue(json!({ "behaviour": behaviour })), &[vec![1.0]]));
        assert_mentions(cause, &["\n    at rogue::Rogue::misbehave\n"]);
    }
}

#[test]
fn a_guest_can_fail_at_one_rank_step_and_parameter_and_then_starts_afresh() {
    let mut codec = rogue(json!({ "behaviour": "eat-memory", "rank": 1, "step": 7, "chunk_of": "weight" }));
    let due = Chunk { step: 7, ..chunk(1) };
    let other = Chunk { spans: &[Span { parameter: "bias", offset: 0, len: 1 }], ..due };
    for (chunk, rank) in [(due, 0), (chunk(1), 1), (other, 1)] {
        faulted(encode(&mut *codec, due, 1, &[1.0]));
        assert_eq!(encode(&mut *codec, chunk, rank, &[1.0]).unwrap(), 1.0_f32.to_le_bytes());
    }
}

#[test]
fn both_calls_see_the_spans_and_can_log() {
    let spans = [Span { parameter: "a", offset: 5, len: 1 }, Span { parameter: "b", offset: 0, len: 2 }];
    let chunk = Chunk { step: 9, spans: &spans, len: 3 };
    for call in ["encode", "combine"] {
        let mut codec = rogue(json!({ "behaviour": "print", "in": call }));
        let part = encode(&mut *codec, chunk, 0, &[0.0; 3]).unwrap();
        codec.combine(chunk, &[&part], &mut [0.0; 3]).unwrap();
        let lines: Vec<String> = codec.take_log().into_iter().map(|line| line.text).collect();
        assert_eq!(lines, ["told to print: step 9, a[5+1] b[0+2]"]);
    }
}

#[test]
fn combine_cannot_learn_its_rank() {
    let results = [0, 1, 2].map(|rank| {
        let mut codec = rogue(json!({ "behaviour": "diverge" }));
        let part = encode(&mut *codec, chunk(1), rank, &[0.0]).unwrap();
        let mut result = [0.0];
        codec.combine(chunk(1), &[&part, &part, &part], &mut result).unwrap();
        result[0]
    });
    assert_ne!(results[0], 0.0);
    assert_eq!(results, [results[0]; 3]);
}

#[test]
fn the_largest_chunks_leave_nothing_behind() {
    // Together they pass more through each instance than its memory holds.
    let (mut codec, values) = (rogue(json!({})), [noise(1, MAX_CHUNK_VALUES)]);
    for _ in 0..260 {
        assert!(reduce(&mut *codec, &values).unwrap() == values[0]);
    }
}
