//! Listing and uploading policies.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use bucketline_core::MAX_COMPONENT_BYTES;
use bucketline_dashboard::{ClientTimeouts, Dashboard};
use serde_json::json;

use crate::fake::{Call, Fake};
use crate::support::{Client, TOKEN, UPLOAD, VIEW_TOKEN, assert_refused, config, json_of, serve_one_model};

#[test]
fn policies_are_listed_with_the_documented_fields() {
    let (_dashboard, _monitor, client) = serve_one_model();
    let expected = json!([{
        "name": "top-k", "sha256": "ab12", "bytes": 100, "world": "custom-reduction", "builtin": true,
        "config_schema": {"type": "object"}
    }]);
    assert_eq!(client.json("/api/v1/policies"), expected);
}

#[test]
fn the_library_gets_the_decoded_name_and_every_byte() {
    let (_dashboard, _monitor, client) = serve_one_model();
    let component = Vec::from_iter((0..3_000_000_u32).map(|index| (index % 251) as u8));
    let info = json_of(client.submit("PUT", "/api/v1/policies/my%20%3Cown%3E", &component), 200);
    assert_eq!((&info["name"], &info["bytes"]), (&json!("my <own>"), &json!(component.len())));
    let calls = client.fake.calls.lock();
    assert!(matches!(&calls[..], [Call::Upload(name, bytes)] if name == "my <own>" && *bytes == component));
}

#[test]
fn a_name_that_is_not_text_is_refused() {
    let (_dashboard, _monitor, client) = serve_one_model();
    assert_refused(client.submit("PUT", "/api/v1/policies/%ff", b"wasm"), 400, "UTF-8");
}

#[test]
fn a_component_may_be_as_long_as_the_limit() {
    let (_dashboard, _monitor, client) = serve_one_model();
    let info = json_of(client.submit("PUT", UPLOAD, &vec![0; MAX_COMPONENT_BYTES]), 200);
    assert_eq!(info["bytes"], MAX_COMPONENT_BYTES);
}

#[test]
fn a_refusal_does_not_wait_for_the_body() {
    let (_dashboard, _monitor, client) = serve_one_model();
    let too_long = MAX_COMPONENT_BYTES + 1;
    for (token, length, status) in [(TOKEN, too_long, 413), ("wrong", 4, 401), (VIEW_TOKEN, 4, 403)] {
        // No "100 Continue" may come first, or curl would send it all.
        for expectation in ["", "\r\nExpect: 100-continue"] {
            let wire = client.begin_as(token, "PUT", UPLOAD, &format!("Content-Length: {length}{expectation}"));
            assert_eq!(wire.answer().0, status);
        }
    }
}

#[test]
fn a_client_that_sends_everything_before_it_reads_gets_its_refusal() {
    let (_dashboard, _monitor, client) = serve_one_model();
    let component = vec![0; MAX_COMPONENT_BYTES + 1];
    for (token, status, cause) in [(TOKEN, 413, "64 MiB"), ("wrong", 401, "wrong token")] {
        let response = client.submit_as(token, "PUT", UPLOAD, &component);
        assert_eq!(response.headers()["connection"], "close");
        assert_refused(response, status, cause);
    }
    assert!(client.fake.calls.lock().is_empty());
}

#[test]
fn a_body_of_undeclared_length_is_held_to_the_same_limit() {
    let (_dashboard, _monitor, client) = serve_one_model();
    let chunk = [b"100000\r\n", &vec![0; 1 << 20][..], b"\r\n"].concat();
    for (mebibytes, status) in [(64, 200), (100, 413)] {
        let mut wire = client.begin("PUT", UPLOAD, "Transfer-Encoding: chunked");
        (0..mebibytes).for_each(|_| wire.send(&chunk));
        wire.send(b"0\r\n\r\n");
        assert_eq!(wire.answer().0, status);
    }
    assert_eq!(client.fake.calls.lock().len(), 1);
}

#[test]
fn an_upload_that_breaks_off_never_reaches_the_library() {
    let (_dashboard, _monitor, client) = serve_one_model();
    let mut wire = client.begin("PUT", UPLOAD, "Content-Length: 8");
    wire.send(b"half");
    wire.stop_sending();
    assert_eq!(wire.answer(), (400, json!({"error": "the body broke off before its end; send it again"})));
    assert!(client.fake.calls.lock().is_empty());
}

#[test]
fn a_slow_upload_outlasts_the_idle_limit_but_a_stalled_one_is_refused() {
    let timeouts = ClientTimeouts { idle: Duration::from_secs(1), pause: Duration::from_secs(4) };
    let dashboard = Dashboard::start_with_timeouts(config(), Arc::new(Fake::default()), timeouts).unwrap();
    let client = Client::of(&dashboard);
    let [mut slow, stalled] = [(); 2].map(|()| client.begin("PUT", UPLOAD, "Content-Length: 4"));
    for _ in 0..4 {
        thread::sleep(Duration::from_millis(1100));
        slow.send(b"x");
    }
    assert_eq!(slow.answer().0, 200);
    let (status, body) = stalled.answer();
    assert_eq!(status, 408);
    assert!(body["error"].as_str().unwrap().contains("4 s"), "{body}");
}
