//! The routes that answer with JSON.

use std::sync::Arc;

use bucketline_telemetry::{Event, Monitor};
use serde_json::json;

use crate::records::{plan, step};
use crate::support::{TOKEN, VIEW_TOKEN, assert_refused, json_of, serve_one_model};

#[test]
fn models_are_listed_by_number_and_end_when_their_monitors_are_dropped() {
    let (dashboard, first, client) = serve_one_model();
    let second = Arc::new(Monitor::new(plan(3)));
    dashboard.add_model(7, "<b>\"Critic\"", &second, &client.steering());
    (4..9).for_each(|number| second.publish(step(number, 3, 1)));
    let run = client.json("/api/v1/models")[0]["run"].take();
    let net = |ended: bool| {
        json!({
            "number": 0, "name": "Net", "record": false, "can_change": !ended, "ended": ended, "first_step": null,
            "last_step": null, "run": run, "failure": null
        })
    };
    let critic = json!({
        "number": 7, "name": "<b>\"Critic\"", "record": false, "can_change": true, "ended": false, "first_step": 4,
        "last_step": 8, "run": run, "failure": null
    });
    assert_eq!(client.json("/api/v1/models"), json!([net(false), critic]));
    assert_eq!(json_of(client.send_as(VIEW_TOKEN, "GET", "/api/v1/models"), 200)[1]["can_change"], false);
    assert_eq!(client.json("/api/v1/models/7/plan")["version"], 3);

    drop(first);
    assert_eq!(client.json("/api/v1/models"), json!([net(true), critic]));
    assert_refused(client.get("/api/v1/models/0/plan"), 404, "no model 0");
}

#[test]
fn only_the_latest_ended_models_stay_listed() {
    let (dashboard, _monitor, client) = serve_one_model();
    for number in 1..=100 {
        dashboard.add_model(number, "Brief", &Arc::new(Monitor::new(plan(0))), &client.steering());
    }
    let listed = client.json("/api/v1/models");
    let numbers = Vec::from_iter(listed.as_array().unwrap().iter().map(|model| model["number"].as_u64().unwrap()));
    assert_eq!(numbers, Vec::from_iter([0].into_iter().chain(84..=100)));
}

#[test]
fn the_plan_is_the_one_that_holds_now() {
    let (_dashboard, monitor, client) = serve_one_model();
    monitor.publish(Event::Plan(Arc::new(plan(1))));
    let recipe = json!({
        "total": "mean", "wire": null, "accumulate_f32": true, "predivide": 1.0, "sparse": null,
        "sparse_bits": null, "custom": null
    });
    let bucket = json!({
        "parameters": ["embedding.weight"], "bytes": 4096, "dtype": "float32", "layout": "sparse", "tail": false,
        "recipe": recipe
    });
    let expected = json!({"version": 1, "bucketing": "size-cap", "reduction": "mean", "buckets": [bucket]});
    assert_eq!(client.json("/api/v1/models/0/plan"), expected);
}

#[test]
fn a_step_has_the_documented_fields() {
    let (_dashboard, monitor, client) = serve_one_model();
    assert_eq!(client.json("/api/v1/models/0/steps"), json!([]));
    monitor.publish(step(0, 0, 1));
    let bucket = json!({
        "first_us": 0, "ready_us": 10, "start_us": 20, "met_us": 0, "end_us": 50, "bytes_sent": 64,
        "last_parameter": null, "rows": null, "strategy": null, "error": null, "norm": null
    });
    let rank = json!({
        "rank": 0, "interval_us": null, "backward_us": 30, "exposed_us": 20, "longest_gap": null, "overflowed": false,
        "wait_before_us": 0, "unseen_collectives": 0, "idle_us": null, "next_gaps": [], "skipped_batch": false,
        "buckets": [bucket], "groups": []
    });
    let expected = json!([{"step": 0, "plan_version": 0, "loss_scale": null, "ended_unix_us": null, "ranks": [rank]}]);
    assert_eq!(client.json("/api/v1/models/0/steps"), expected);
}

#[test]
fn last_selects_the_most_recent_steps_oldest_first() {
    let (_dashboard, monitor, client) = serve_one_model();
    (0..150).for_each(|number| monitor.publish(step(number, 0, 1)));
    for (query, first) in [("?last=2", 148), ("?last=0", 150), ("?last=18446744073709551615", 0), ("", 50)] {
        let steps = client.json(&format!("/api/v1/models/0/steps{query}"));
        let numbers: Vec<_> = steps.as_array().unwrap().iter().map(|step| step["step"].as_u64().unwrap()).collect();
        assert_eq!(numbers, Vec::from_iter(first..150), "{query}");
    }
}

#[test]
fn a_bad_query_is_refused() {
    let (_dashboard, _monitor, client) = serve_one_model();
    for query in ["last=-1", "last=ten", "last=1.5", "last=99999999999999999999999", "lats=1", "last=1&last=2"] {
        assert_refused(client.get(&format!("/api/v1/models/0/steps?{query}")), 400, query);
    }
}

#[test]
fn a_bad_or_unknown_model_number_is_refused() {
    let (_dashboard, _monitor, client) = serve_one_model();
    for route in ["plan", "steps", "history", "summary", "status", "events", "updates", "trace", "swaps", "log"] {
        for number in ["-1", "Net", "%ff", "99999999999999999999999"] {
            assert_refused(client.get(&format!("/api/v1/models/{number}/{route}")), 400, "whole number");
        }
        assert_refused(client.get(&format!("/api/v1/models/1/{route}")), 404, "no model 1");
    }
}

#[test]
fn an_unknown_path_is_refused() {
    let (_dashboard, _monitor, client) = serve_one_model();
    for path in ["/api/v2/models", "/api/v1/models/0", "/missing.js", "/../package.json"] {
        assert_refused(client.get(path), 404, path);
    }
}

#[test]
fn a_wrong_method_is_refused() {
    let (_dashboard, _monitor, client) = serve_one_model();
    for path in ["/api/v1/models/0/plan", "/"] {
        let response = client.send_as(TOKEN, "DELETE", path);
        assert_eq!(response.headers()["allow"], "GET,HEAD");
        assert_refused(response, 405, "DELETE");
    }
}
