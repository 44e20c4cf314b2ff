//! What all routes that call the library or a steering have in common.

use std::net::TcpListener;

use bucketline_core::Refusal;
use serde_json::json;

use crate::fake::Mood;
use crate::support::{Client, POLICY, PREVIEW, UPLOAD, VIEW_TOKEN, Wire, assert_refused, json_of, serve_one_model};
use crate::waiting::wait_until;

const BODY: &[u8] = br#"{"swap": 0}"#;
const LIST: (&str, &str) = ("GET", "/api/v1/policies");
const CHANGES: [(&str, &str); 3] = [("PUT", UPLOAD), ("PUT", POLICY), ("POST", PREVIEW)];
const ROUTES: [(&str, &str); 4] = [LIST, CHANGES[0], CHANGES[1], CHANGES[2]];

fn ask(client: &Client, route @ (method, path): (&str, &str)) -> Wire {
    let body = if route == LIST { &[] } else { BODY };
    let mut wire = client.begin(method, path, &format!("Content-Length: {}", body.len()));
    wire.send(body);
    wire
}

#[test]
fn each_refusal_has_its_status_and_keeps_its_words() {
    let (_dashboard, _monitor, client) = serve_one_model();
    let cause = || "\"why\"\n<and> how".to_owned();
    for (refusal, status) in [
        (Refusal::Unknown(cause()), 404),
        (Refusal::Invalid(cause()), 422),
        (Refusal::TooLarge(cause()), 413),
        (Refusal::Conflict(cause()), 409),
        (Refusal::Busy(cause()), 429),
        (Refusal::Host(cause()), 500),
    ] {
        *client.fake.mood.lock() = Mood::Refuse(refusal);
        for route in ROUTES {
            assert_eq!(ask(&client, route).answer(), (status, json!({"error": cause()})), "{route:?}");
        }
    }
}

#[test]
fn a_panic_is_an_error_and_frees_its_place() {
    let (_dashboard, _monitor, client) = serve_one_model();
    *client.fake.mood.lock() = Mood::Panic;
    (0..5).for_each(|_| assert_refused(client.submit("PUT", UPLOAD, BODY), 500, "a bug in bucketline"));
    *client.fake.mood.lock() = Mood::Accept;
    assert_eq!(client.submit("PUT", UPLOAD, BODY).status(), 200);
}

#[test]
fn only_the_full_token_uploads_previews_or_swaps() {
    let (_dashboard, _monitor, client) = serve_one_model();
    for (method, path) in CHANGES {
        assert_refused(client.submit_as(VIEW_TOKEN, method, path, BODY), 403, "only read");
        assert_refused(client.submit_as("wrong", method, path, BODY), 401, "wrong token");
        assert_refused(client.submit_as("", method, path, BODY), 401, "no token");
        let response = client.send_as(VIEW_TOKEN, "GET", path);
        assert_eq!(response.headers()["allow"], method);
        assert_refused(response, 405, "GET");
    }
    assert!(client.fake.calls.lock().is_empty());
}

#[test]
fn a_query_is_refused_and_nothing_is_done() {
    let (_dashboard, _monitor, client) = serve_one_model();
    for (method, path) in CHANGES {
        assert_refused(client.submit(method, &format!("{path}?dry_run=true"), BODY), 400, "which takes none");
    }
    assert!(client.fake.calls.lock().is_empty());
}

#[test]
fn calls_beyond_a_limit_are_refused_while_the_server_goes_on() {
    let (_dashboard, _monitor, client) = serve_one_model();
    let gate = client.fake.gate.write();
    let routes = ROUTES.into_iter().zip([8, 4, 4, 4]).flat_map(|(route, count)| vec![route; count]);
    let pending = Vec::from_iter(routes.map(|route| ask(&client, route)));
    client.fake.wait_for_calls(pending.len());

    assert_refused(client.get(LIST.1), 429, "8 listings");
    assert_refused(client.submit("PUT", UPLOAD, BODY), 429, "4 uploads");
    assert_refused(client.submit("PUT", POLICY, BODY), 429, "8 previews and swaps");
    assert_refused(client.submit("POST", PREVIEW, BODY), 429, "8 previews and swaps");
    assert_eq!(client.json("/api/v1/models/0/plan")["version"], 0);

    drop(gate);
    pending.into_iter().for_each(|wire| assert_eq!(wire.answer().0, 200));
    ROUTES.into_iter().for_each(|route| assert_eq!(ask(&client, route).answer().0, 200));
}

#[test]
fn a_call_keeps_its_place_when_its_client_leaves() {
    let (_dashboard, _monitor, client) = serve_one_model();
    let gate = client.fake.gate.write();
    let pending = [(); 4].map(|()| ask(&client, ("PUT", UPLOAD)));
    client.fake.wait_for_calls(4);
    drop(pending);
    assert_refused(client.submit("PUT", UPLOAD, BODY), 429, "4 uploads");
    drop(gate);
    wait_until("a place is free", || client.submit("PUT", UPLOAD, BODY).status() == 200);
}

#[test]
fn an_upload_takes_its_place_before_its_body_is_read() {
    let (_dashboard, _monitor, client) = serve_one_model();
    let sending = [(); 4].map(|()| {
        let mut wire = client.begin("PUT", UPLOAD, "Content-Length: 1\r\nExpect: 100-continue");
        wire.await_continue();
        wire
    });
    assert_eq!(client.begin("PUT", UPLOAD, "Content-Length: 1").answer().0, 429);
    drop(sending);
    wait_until("a place is free", || client.submit("PUT", UPLOAD, BODY).status() == 200);
}

#[test]
fn stopping_answers_pending_calls_and_does_not_wait_for_them() {
    let (dashboard, _monitor, client) = serve_one_model();
    let _gate = client.fake.gate.write();
    let pending = ROUTES.map(|route| ask(&client, route));
    client.fake.wait_for_calls(pending.len());
    drop(dashboard);
    TcpListener::bind(&client.address).expect("the port is free");
    for wire in pending {
        assert_eq!(wire.answer(), (503, json!({"error": "the dashboard stopped before this request was done"})));
    }
}

#[test]
fn a_request_in_progress_does_not_keep_an_ended_model() {
    let (_dashboard, monitor, client) = serve_one_model();
    let events = client.follow();
    let _gate = client.fake.gate.write();
    let _in_the_steering = [ask(&client, ("PUT", POLICY)), ask(&client, ("POST", PREVIEW))];
    client.fake.wait_for_calls(2);
    let mut still_sending = client.begin("PUT", POLICY, "Content-Length: 2\r\nExpect: 100-continue");
    still_sending.await_continue();

    drop(monitor);
    assert_eq!(json_of(client.get("/api/v1/models"), 200)[0]["ended"], true);
    assert_eq!(Vec::from_iter(events.map(|(name, _)| name)), ["end"]);
}
