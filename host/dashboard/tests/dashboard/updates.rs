//! What a client that polls is told: ticks, faults, a failure, and that the run is another.

use std::sync::Arc;

use bucketline_core::{FaultRecord, SwapRecord, SwapState};
use bucketline_telemetry::{Event, RankState, RankStatus};
use serde_json::{Value, json};

use crate::records::{fault, log_line, step, swap};
use crate::support::{TOKEN, assert_refused, serve_one_model};

const UPDATES: &str = "/api/v1/models/0/updates";

#[test]
fn updates_have_the_ticks_since_a_step_and_count_other_changes() {
    let (_dashboard, monitor, client) = serve_one_model();
    (0..400).for_each(|number| monitor.publish(step(number, 0, 1)));
    [Event::Swap(swap(0, SwapState::Applied)), log_line("a"), log_line("b")]
        .into_iter()
        .for_each(|e| monitor.publish(e));
    for (query, first) in [("", 100), ("?since=398", 398), ("?since=399&wait=true", 399)] {
        let updates = client.json(&format!("{UPDATES}{query}"));
        let steps = updates["ticks"].as_array().unwrap().iter().map(|tick| tick["step"].as_u64().unwrap());
        assert_eq!(Vec::from_iter(steps), Vec::from_iter(first..400));
        assert_eq!(json!([updates["swap_events"], updates["log_events"], updates["ended"]]), json!([1, 2, false]));
        assert!(updates["status"]["last_step_age_us"].is_u64());
    }
}

#[test]
fn a_fault_stays_in_the_status_with_what_followed_until_another_swap() {
    let (_dashboard, monitor, client) = serve_one_model();
    let text = || client.json(UPDATES)["status"]["fault"]["text"].take();
    let fail = |id, state, policy: &str| {
        let fault = FaultRecord { policy: policy.into(), ..fault() };
        monitor.publish(Event::Fault(Arc::new(fault.clone())));
        monitor.publish(Event::Swap(Arc::new(SwapRecord { fault: Some(fault), ..(*swap(id, state)).clone() })));
    };
    fail(1, SwapState::Applied, "mine");
    assert_eq!(
        text(),
        "The policy mine failed on rank 2 in step 7. It was taken out, and training goes on without it."
    );
    (2..4).for_each(|id| fail(id, SwapState::Applied, "size-cap"));
    assert!(text().as_str().unwrap().contains("size-cap failed 2 times, last on rank 2 in step 7. Backward raises"));
    fail(4, SwapState::Failed, "mine");
    monitor.publish(Event::Swap(swap(5, SwapState::Pending)));
    assert_eq!(text(), "The policy mine failed on rank 2 in step 7. The swap was called off.");
    monitor.publish(Event::Swap(swap(5, SwapState::Applied)));
    assert_eq!(text(), Value::Null);
}

#[test]
fn a_dead_rank_is_still_named_when_the_model_is_gone() {
    let (_dashboard, monitor, client) = serve_one_model();
    let alive = Arc::downgrade(&monitor);
    let dead = RankStatus { rank: 1, state: RankState::Dead, place: String::new(), since_us: 0 };
    monitor.health().observe_ranks(move || Vec::from_iter(alive.upgrade().map(|_| dead.clone())));
    let cause = "Rank 1 died or cannot be reached.";
    assert_eq!(client.json(UPDATES)["status"]["failure"], cause);
    drop(monitor);
    let listed = client.json("/api/v1/models")[0].take();
    assert_eq!([&listed["ended"], &listed["failure"]], [&json!(true), &json!(cause)]);
}

#[test]
fn a_request_that_is_meant_for_another_run_is_refused() {
    let [(_first, _, earlier), (_second, _monitor, client)] = [(); 2].map(|()| serve_one_model());
    let [earlier_run, run] = [&earlier, &client].map(|client| client.json("/api/v1/models")[0]["run"].take());
    let agent = ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().new_agent();
    let get = |run: &Value| {
        let request = agent.get(format!("http://{}{UPDATES}", client.address));
        request
            .header("Authorization", format!("Bearer {TOKEN}"))
            .header("Bucketline-Run", run.as_str().unwrap())
            .call()
    };
    assert_eq!(get(&run).unwrap().status(), 200);
    assert_refused(get(&earlier_run).unwrap(), 412, "another run");
}
