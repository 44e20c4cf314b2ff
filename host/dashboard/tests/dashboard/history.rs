//! Ticks, summaries, earlier plans and single steps of a live model.

use std::sync::Arc;

use bucketline_core::{BucketTiming, RankTiming, SparseStrategy, StepRecord, SwapRecord, SwapState};
use bucketline_telemetry::Event;
use serde_json::{Value, json};

use crate::records::{plan, step, swap};
use crate::support::{Events, assert_refused, serve_one_model};

/// Rank 1 starts backward 4 ms after rank 0, which therefore waits for it.
fn two_rank_step(step: u64, plan_version: u64) -> Event {
    let rank = |rank, met_us| {
        let bucket = BucketTiming {
            first_us: 1000,
            ready_us: 2000,
            start_us: 2500,
            met_us,
            end_us: met_us + 2000,
            bytes_sent: 8000,
            last_parameter: Some(0),
            rows: Some(70),
            strategy: Some(SparseStrategy::ByOwner),
            error: None,
            norm: Some(1.0 + rank as f32),
        };
        let (interval_us, exposed_us) = (Some(20_000), bucket.end_us - 4000);
        RankTiming { rank, interval_us, backward_us: 4000, exposed_us, buckets: vec![bucket], ..Default::default() }
    };
    let ranks = vec![rank(0, 6500), rank(1, 2500)];
    Event::Step(Arc::new(StepRecord { step, plan_version, loss_scale: Some(1024.0), ended_unix_us: Some(7), ranks }))
}

fn numbers(list: &Value) -> Vec<u64> {
    list.as_array().unwrap().iter().map(|entry| entry["step"].as_u64().unwrap()).collect()
}

#[test]
fn a_brief_stream_and_the_history_have_the_same_ticks() {
    let (_dashboard, monitor, client) = serve_one_model();
    let mut events = Events::of(client.get("/api/v1/models/0/events?brief=true")).skip(1);
    monitor.publish(two_rank_step(0, 0));
    let tick = json!({
        "step": 0, "plan_version": 0, "loss_scale": 1024.0, "step_us": 20_000, "backward_us": 4000, "exposed_us": 2500,
        "communication_us": 2000, "hidden_share": 0.375, "overflowed": false, "skipped": false, "ended_unix_us": 7,
        "wait_before_us": 0, "unseen_collectives": 0, "bytes_sent": 8000, "error": null, "gradient_norm": 1.5,
        "skipped_batches": 0
    });
    assert_eq!(client.json("/api/v1/models/0/history"), json!([tick]));
    assert_eq!(events.next(), Some(("tick".into(), tick)));
}

#[test]
fn a_step_that_comes_late_keeps_its_plan_and_its_skip() {
    let (_dashboard, monitor, client) = serve_one_model();
    monitor.publish(Event::Skipped(0));
    monitor.publish(Event::Plan(Arc::new(plan(1))));
    (0..3).for_each(|number| monitor.publish(two_rank_step(number, number / 2)));
    (0..2).for_each(|_| monitor.publish(Event::Skipped(2)));
    let history = client.json("/api/v1/models/0/history");
    assert_eq!(Vec::from_iter(history.as_array().unwrap().iter().map(|tick| &tick["skipped"])), [true, false, true]);
    for (query, version, steps) in [("?plan_version=1", 1, 1), ("?plan_version=0", 0, 2), ("?until=0", 0, 1)] {
        let summary = client.json(&format!("/api/v1/models/0/summary{query}"));
        assert_eq!([&summary["plan_version"], &summary["steps"], &summary["skipped_steps"]], [version, steps, 1]);
    }
}

#[test]
fn a_summary_has_a_row_a_bucket_and_a_row_a_rank() {
    let (_dashboard, monitor, client) = serve_one_model();
    let empty = client.json("/api/v1/models/0/summary");
    assert_eq!([&empty["steps"], &empty["step_us"], &empty["buckets"]], [&json!(0), &Value::Null, &json!([])]);

    (0..12).for_each(|number| monitor.publish(two_rank_step(number, 0)));
    let summary = client.json("/api/v1/models/0/summary");
    let bucket = json!({
        "bucket": 0, "transfer_us": {"p10": 2000.0, "p50": 2000.0, "p90": 2000.0, "p99": 2000.0}, "wait_us": 2000.0,
        "exposed_us": 500.0, "bytes_sent": 8000.0, "bytes_per_second": 4e6, "last_parameter": "embedding.weight",
        "rows": 70.0, "strategy": "by-owner", "bytes_saved": null, "error": null, "norm": 1.0,
        "bytes_gathered": null, "gather_us": null
    });
    assert_eq!(summary["buckets"], json!([bucket]));
    let ranks = json!([
        {"rank": 0, "backward_us": 4000.0, "exposed_us": 4500.0, "late_share": 0.0, "late_us": 0.0,
            "wait_before_us": 0.0, "gradient_norm": 1.0, "skipped_batches": 0},
        {"rank": 1, "backward_us": 4000.0, "exposed_us": 500.0, "late_share": 1.0, "late_us": 4000.0,
            "wait_before_us": 0.0, "gradient_norm": 2.0, "skipped_batches": 0}
    ]);
    assert_eq!(summary["ranks"], ranks);
    assert_eq!(summary["findings"][0]["rank"], 1);
}

#[test]
fn the_figures_from_before_a_swap_outlive_its_steps_but_history_is_bounded() {
    let (_dashboard, monitor, client) = serve_one_model();
    (0..300).for_each(|number| monitor.publish(two_rank_step(number, 0)));
    monitor.publish(Event::Plan(Arc::new(plan(1))));
    (300..6000).for_each(|number| monitor.publish(step(number, 1, 1)));
    let before = client.json("/api/v1/models/0/summary?plan_version=0");
    assert_eq!([&before["steps"], &before["step_us"]["p50"], &before["ranks"]], [&json!(200), &json!(2e4), &json!([])]);
    assert_eq!(numbers(&client.json("/api/v1/models/0/history?last=9999")), Vec::from_iter(6000 - 4096..6000));
    assert_eq!(client.json("/api/v1/models")[0]["first_step"], 6000 - 1024);

    (2..=64).for_each(|version| monitor.publish(Event::Plan(Arc::new(plan(version)))));
    assert_eq!(client.json("/api/v1/models/0/plan?version=1"), json!(plan(1)));
    assert_refused(client.get("/api/v1/models/0/plan?version=0"), 404, "no plan 0");
    assert_refused(client.get("/api/v1/models/0/summary?plan_version=0"), 404, "no plan 0");
}

#[test]
fn the_summary_of_a_swap_covers_all_its_plans() {
    let (_dashboard, monitor, client) = serve_one_model();
    for (id, version) in [(0, 0), (1, 5)] {
        let applied = SwapRecord { plan_version: Some(version), ..(*swap(id, SwapState::Applied)).clone() };
        monitor.publish(Event::Swap(Arc::new(applied)));
    }
    for version in 0..7 {
        monitor.publish(Event::Plan(Arc::new(plan(version))));
        (0..6).for_each(|number| monitor.publish(two_rank_step(6 * version + number, version)));
    }
    for (id, version, steps) in [(0, 4, 30), (1, 6, 12)] {
        let summary = client.json(&format!("/api/v1/models/0/summary?swap={id}"));
        assert_eq!([&summary["plan_version"], &summary["steps"]], [version, steps]);
    }
    for (query, version, steps, plan_steps) in [("", 6, 12, 6), ("?until=24", 4, 25, 1), ("?until=30", 5, 1, 1)] {
        let summary = client.json(&format!("/api/v1/models/0/summary{query}"));
        assert_eq!([&summary["plan_version"], &summary["steps"], &summary["plan_steps"]], [version, steps, plan_steps]);
    }
    let after_a_replan = client.json("/api/v1/models/0/summary?until=24");
    assert_eq!(after_a_replan["findings"][0]["kind"], "late-rank");
    assert_refused(client.get("/api/v1/models/0/summary?swap=2"), 404, "swap 2 was not applied");
    assert_refused(client.get("/api/v1/models/0/summary?swap=1&until=3"), 400, "or else");
}

#[test]
fn a_buckets_norms_are_of_one_plan() {
    let (_dashboard, monitor, client) = serve_one_model();
    (0..5).for_each(|number| monitor.publish(two_rank_step(number, number / 3)));
    let get = |query: &str| client.json(&format!("/api/v1/models/0/norms?{query}"));
    assert_eq!(get("last=1"), json!([{"step": 4, "ranks": [1.0, 2.0]}]));
    assert_eq!(numbers(&get("")), [0, 1, 2, 3, 4]);
    assert_eq!(numbers(&get("bucket=0")), [3, 4]);
    assert_eq!(numbers(&get("bucket=0&until=2")), [0, 1, 2]);
    assert_eq!(get("bucket=1"), json!([]));
}

#[test]
fn one_step_and_one_rank_can_be_asked_for() {
    let (_dashboard, monitor, client) = serve_one_model();
    [3, 4, 6, 7].into_iter().for_each(|number| monitor.publish(two_rank_step(number, 0)));
    let get = |query: &str| client.json(&format!("/api/v1/models/0/steps?{query}"));
    assert_eq!(numbers(&get("step=4")), [4]);
    assert_eq!(numbers(&get("until=6&last=2")), [4, 6]);
    assert_eq!(get("step=4&rank=1")[0]["ranks"], json!([get("step=4")[0]["ranks"][1]]));
    for (query, status, cause) in [
        ("step=5", 404, "no step 5"),
        ("step=0", 404, "no step 0"),
        ("rank=2", 404, "no rank 2"),
        ("step=4&last=1", 400, "or else"),
    ] {
        assert_refused(client.get(&format!("/api/v1/models/0/steps?{query}")), status, cause);
    }
}

#[test]
fn a_trace_lines_the_ranks_up_without_a_common_clock() {
    let (_dashboard, monitor, client) = serve_one_model();
    (0..2).for_each(|number| monitor.publish(two_rank_step(number, 0)));
    let trace = client.json("/api/v1/models/0/trace");
    let slices = |name: &str| {
        let events = trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["name"] == name);
        Vec::from_iter(events.map(|event| ["pid", "ts", "dur"].map(|field| event[field].as_u64().unwrap())))
    };
    assert_eq!(slices("backward"), [[1, 0, 4000], [2, 4000, 4000], [1, 20_000, 4000], [2, 24_000, 4000]]);
    assert_eq!(slices("transferring"), [[1, 6500, 2000], [2, 6500, 2000], [1, 26_500, 2000], [2, 26_500, 2000]]);
    assert_eq!(slices("waiting"), [[1, 2500, 4000], [1, 22_500, 4000]]);
}

#[test]
fn long_answers_are_cut_and_those_that_nobody_reads_are_limited() {
    let (_dashboard, monitor, client) = serve_one_model();
    (0..5).for_each(|number| monitor.publish(step(number, 0, 1 << 17)));
    let mut unread = Vec::new();
    let refusal = loop {
        let answer = client.get("/api/v1/models/0/steps");
        if answer.status() != 200 {
            break answer;
        }
        unread.push(answer);
        assert!(unread.len() < 10);
    };
    assert_refused(refusal, 429, "256 MiB");
    assert_eq!(client.json("/api/v1/models/0/history?last=1")[0]["step"], 4);

    #[derive(serde::Deserialize)]
    struct Numbered {
        step: u64,
    }
    let read = std::io::BufReader::new(unread.remove(0).into_body().into_reader());
    let steps: Vec<Numbered> = serde_json::from_reader(read).unwrap();
    assert_eq!(Vec::from_iter(steps.iter().map(|entry| entry.step)), [3, 4]);
}
