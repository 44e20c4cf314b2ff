//! Previews, swaps, their history and the guests' log.

use std::sync::Arc;

use bucketline_core::{PolicyChoice, Steering, SwapRecord, SwapRequest, SwapState};
use bucketline_telemetry::Event;
use serde_json::{Value, json};

use crate::fake::{Call, Fake};
use crate::records::{fault, log_line, plan, swap};
use crate::support::{Client, POLICY, PREVIEW, assert_refused, json_of, serve_one_model};

const STEERING_ROUTES: [(&str, &str); 2] = [("PUT", POLICY), ("POST", PREVIEW)];

fn choice(name: &str, sha256: Option<&str>, config: Value) -> Option<PolicyChoice> {
    Some(PolicyChoice { name: name.into(), sha256: sha256.map(Into::into), config })
}

/// What the steering gets for `body`, which must be the same by either route.
fn request_for(client: &Client, body: &str) -> SwapRequest {
    for (method, path) in STEERING_ROUTES {
        assert_eq!(client.submit(method, path, body.as_bytes()).status(), 200, "{body}");
    }
    let calls = Vec::from_iter(client.fake.calls.lock().drain(..));
    let [Call::Propose(proposed), Call::Preview(previewed)] = &calls[..] else { panic!("{calls:?}") };
    assert_eq!(format!("{proposed:?}"), format!("{previewed:?}"));
    proposed.clone()
}

fn assert_both_refuse(client: &Client, body: &[u8], status: u16, cause: &str) {
    for (method, path) in STEERING_ROUTES {
        assert_refused(client.submit(method, path, body), status, cause);
    }
    assert!(client.fake.calls.lock().is_empty());
}

#[test]
fn a_swap_answers_with_its_pending_entry() {
    let (_dashboard, _monitor, client) = serve_one_model();
    let bucketing = json!({"name": "size-cap", "sha256": "ab12", "config": {"cap_mb": 5}});
    let expected = json!({
        "id": 1, "state": "pending", "step": null, "plan_version": null,
        "bucketing": bucketing, "reduction": null, "fault": null
    });
    assert_eq!(json_of(client.submit("PUT", POLICY, br#"{"bucketing": "size-cap"}"#), 200), expected);
}

#[test]
fn a_preview_answers_with_a_plan() {
    let (_dashboard, _monitor, client) = serve_one_model();
    let mut expected = json!(plan(9));
    expected["losses"] = json!([]);
    assert_eq!(json_of(client.submit("POST", PREVIEW, br#"{"reduction": "half"}"#), 200), expected);
}

#[test]
fn a_request_names_policies_in_full_or_bare_or_an_entry_of_the_history() {
    let (_dashboard, _monitor, client) = serve_one_model();
    let body = r#"{"bucketing": {"name": "a", "sha256": "ab12", "config": {"cap_mb": 0.1}}, "reduction": "b"}"#;
    let request = request_for(&client, body);
    assert_eq!(request.bucketing, choice("a", Some("ab12"), json!({"cap_mb": 0.1})));
    assert_eq!((request.reduction, request.swap), (choice("b", None, Value::Null), None));

    let request = request_for(&client, r#"{"bucketing": "a", "reduction": null}"#);
    assert_eq!((request.bucketing, request.reduction), (choice("a", None, Value::Null), None));

    let request = request_for(&client, r#"{"swap": 3}"#);
    assert_eq!((request.bucketing, request.reduction, request.swap), (None, None, Some(3)));
}

#[test]
fn the_content_type_does_not_matter() {
    let (_dashboard, _monitor, client) = serve_one_model();
    for kind in ["application/json", "application/x-www-form-urlencoded", "text/plain"] {
        let mut wire = client.begin("PUT", POLICY, &format!("Content-Type: {kind}\r\nContent-Length: 11"));
        wire.send(br#"{"swap": 0}"#);
        assert_eq!(wire.answer().0, 200, "{kind}");
    }
}

#[test]
fn a_byte_order_mark_does_not_matter() {
    let (_dashboard, _monitor, client) = serve_one_model();
    assert_eq!(request_for(&client, "\u{feff}{\"swap\": 3}\r\n").swap, Some(3));
}

#[test]
fn a_body_that_is_no_swap_is_refused() {
    let (_dashboard, _monitor, client) = serve_one_model();
    let cases: [(&[u8], &str); 12] = [
        (b"", "cannot be read as JSON"),
        (b"{bucketing: a}", "line 1 column 2"),
        (b"{} {}", "trailing characters"),
        (b"{\"bucketing\": \"\xff\"}", "cannot be read as JSON"),
        (b"[null, null, 0]", "not an object"),
        (br#""size-cap""#, "not an object"),
        (br#"{"bucketting": "a"}"#, "unknown field `bucketting`"),
        (br#"{"bucketing": {"name": "a", "cap_mb": 5}}"#, "unknown field `cap_mb`"),
        (br#"{"bucketing": {"config": {}}}"#, "missing field `name`"),
        (br#"{"reduction": ["a"]}"#, "`reduction` is neither"),
        (br#"{"bucketing": 5}"#, "`bucketing` is neither"),
        (br#"{"swap": -1}"#, "-1"),
    ];
    for (body, cause) in cases {
        assert_both_refuse(&client, body, 400, cause);
    }
}

#[test]
fn a_body_may_nest_up_to_the_limit() {
    let (_dashboard, _monitor, client) = serve_one_model();
    let nested = |levels: usize| {
        format!(r#"{{"bucketing": {{"name": "a", "config": {}{}}}}}"#, "[".repeat(levels - 2), "]".repeat(levels - 2))
    };
    assert!(request_for(&client, &nested(32)).bucketing.is_some());
    assert_both_refuse(&client, nested(33).as_bytes(), 400, "32 levels");
    assert_both_refuse(&client, nested(100_000).as_bytes(), 400, "recursion limit");
}

#[test]
fn a_body_may_be_as_long_as_the_limit() {
    let (_dashboard, _monitor, client) = serve_one_model();
    let padded = |length: usize| format!(r#"{{"swap": 0}}{}"#, " ".repeat(length - 11));
    assert_eq!(request_for(&client, &padded(1 << 20)).swap, Some(0));
    assert_both_refuse(&client, padded((1 << 20) + 1).as_bytes(), 413, "1 MiB");
}

#[test]
fn a_request_goes_to_its_own_model_while_that_has_a_steering() {
    let (dashboard, monitor, client) = serve_one_model();
    let other = Arc::new(Fake::default());
    dashboard.add_model(1, "Other", &monitor, &(other.clone() as Arc<dyn Steering>));
    assert_eq!(client.submit("PUT", "/api/v1/models/1/policy", br#"{"swap": 0}"#).status(), 200);
    assert_eq!((client.fake.calls.lock().len(), other.calls.lock().len()), (0, 1));

    drop(other);
    for (method, route) in [("PUT", "policy"), ("POST", "preview")] {
        for (number, status, cause) in [("1", 404, "no model 1"), ("2", 404, "no model 2"), ("x", 400, "whole number")]
        {
            let path = format!("/api/v1/models/{number}/{route}");
            assert_refused(client.submit(method, &path, br#"{"swap": 0}"#), status, cause);
        }
    }
}

#[test]
fn the_history_has_each_swap_as_it_last_stood() {
    let (_dashboard, monitor, client) = serve_one_model();
    assert_eq!(client.json("/api/v1/models/0/swaps"), json!([]));
    let failed = Arc::new(SwapRecord { fault: Some(fault()), ..(*swap(1, SwapState::Failed)).clone() });
    for entry in [swap(0, SwapState::Applied), swap(1, SwapState::Pending), Arc::clone(&failed)] {
        monitor.publish(Event::Swap(entry));
    }
    let history = client.json("/api/v1/models/0/swaps");
    assert_eq!(history, json!([swap(0, SwapState::Applied), failed]));
    assert_eq!(history[1]["fault"], json!({"step": 7, "rank": 2, "policy": "mine", "error": "trap\n0: encode"}));
}

#[test]
fn the_log_has_the_guests_lines_oldest_first() {
    let (_dashboard, monitor, client) = serve_one_model();
    let texts = ["<b>first", "second\n"];
    texts.into_iter().for_each(|text| monitor.publish(log_line(text)));
    let expected = texts.map(|text| json!({"step": 3, "rank": 1, "policy": "mine", "level": "warn", "text": text}));
    assert_eq!(client.json("/api/v1/models/0/log"), json!(expected));
}
