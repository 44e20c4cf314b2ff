//! The stream of server-sent events.

use std::sync::Arc;

use bucketline_core::SwapState;
use bucketline_telemetry::Event;
use serde_json::json;

use crate::records::{fault, log_line, plan, step, swap};
use crate::support::{EVENTS, Events, serve_one_model};

#[test]
fn a_stream_opens_with_the_current_plan() {
    let (_dashboard, monitor, client) = serve_one_model();
    monitor.publish(Event::Plan(Arc::new(plan(4))));
    assert_eq!(Events::of(client.get(EVENTS)).next(), Some(("plan".into(), json!(plan(4)))));
}

#[test]
fn every_client_gets_later_events_in_order_and_an_end_when_the_monitor_is_dropped() {
    let (_dashboard, monitor, client) = serve_one_model();
    monitor.publish(step(0, 0, 1));
    let streams = [client.follow(), client.follow()];
    monitor.publish(step(1, 0, 1));
    monitor.publish(Event::Plan(Arc::new(plan(1))));
    monitor.publish(step(2, 1, 1));
    let steps = client.json("/api/v1/models/0/steps");
    drop(monitor);

    let expected =
        [("step", steps[1].clone()), ("plan", json!(plan(1))), ("step", steps[2].clone()), ("end", json!({}))];
    for stream in streams {
        assert_eq!(Vec::from_iter(stream), expected.clone().map(|(name, data)| (name.to_owned(), data)));
    }
}

#[test]
fn a_name_with_line_breaks_stays_inside_its_event() {
    let (_dashboard, monitor, client) = serve_one_model();
    let mut events = client.follow();
    let mut plan = plan(1);
    plan.buckets[0].parameters = vec!["a\r\n\nevent: end\ndata: {}\n\n".into()];
    monitor.publish(Event::Plan(Arc::new(plan.clone())));
    assert_eq!(events.next(), Some(("plan".into(), json!(plan))));
}

#[test]
fn a_client_that_does_not_read_blocks_nothing_and_learns_what_it_lost() {
    // Each half is far more than the sockets' buffers hold, so the plan between them is lost too.
    const STEPS: u64 = 4000;
    let (_dashboard, monitor, client) = serve_one_model();
    let stuck = client.follow();
    (0..STEPS / 2).for_each(|number| monitor.publish(step(number, 0, 500)));
    monitor.publish(Event::Plan(Arc::new(plan(1))));
    (STEPS / 2..STEPS).for_each(|number| monitor.publish(step(number, 1, 500)));
    assert_eq!(client.json("/api/v1/models/0/steps?last=1")[0]["step"], STEPS - 1);
    drop(monitor);

    let (mut plan_version, mut received, mut lost) = (0, Vec::new(), 0);
    for (name, data) in stuck {
        match name.as_str() {
            "plan" => plan_version = data["version"].as_u64().unwrap(),
            "lost" => lost += data["events"].as_u64().unwrap(),
            "step" => {
                assert_eq!(data["plan_version"], plan_version, "a step came without its plan");
                received.push(data["step"].as_u64().unwrap());
            }
            other => assert_eq!(other, "end"),
        }
    }
    assert_eq!(received.last(), Some(&(STEPS - 1)));
    assert!(received.is_sorted());
    // The plan's event counts as lost, unless it slipped through between two losses.
    let lost_steps = STEPS - received.len() as u64;
    assert!(lost_steps > 0 && (lost_steps..=lost_steps + 1).contains(&lost), "{lost_steps} steps, {lost} events");
}

#[test]
fn swaps_faults_and_log_lines_come_in_order_with_the_steps() {
    let (_dashboard, monitor, client) = serve_one_model();
    let events = client.follow();
    monitor.publish(Event::Swap(swap(1, SwapState::Pending)));
    monitor.publish(log_line("a\n\nevent: end\n"));
    monitor.publish(step(0, 0, 1));
    monitor.publish(Event::Fault(Arc::new(fault())));
    monitor.publish(Event::Swap(swap(1, SwapState::Applied)));
    let expected = [
        ("swap", json!(swap(1, SwapState::Pending))),
        ("log", json!(monitor.log()[0])),
        ("step", json!(monitor.steps(1)[0])),
        ("fault", json!(fault())),
        ("swap", json!(swap(1, SwapState::Applied))),
        ("end", json!({})),
    ];
    drop(monitor);
    assert_eq!(Vec::from_iter(events), expected.map(|(name, data)| (name.to_owned(), data)));
}

#[test]
fn a_flood_of_steps_skips_and_log_lines_pushes_out_no_swap_or_fault() {
    const SWAPS: u64 = 200;
    const STEPS_A_SWAP: u64 = 300;
    let (_dashboard, monitor, client) = serve_one_model();
    let events = client.follow();
    for id in 0..SWAPS {
        monitor.publish(Event::Fault(Arc::new(fault())));
        monitor.publish(Event::Swap(swap(id, SwapState::Applied)));
        for number in id * STEPS_A_SWAP..(id + 1) * STEPS_A_SWAP {
            monitor.publish(step(number, 0, 20));
            monitor.publish(Event::Skipped(number));
            monitor.publish(log_line("chatter"));
        }
    }
    drop(monitor);

    let (mut swaps, mut faults, mut others, mut lost) = (Vec::new(), 0, 0, 0);
    for (name, data) in events {
        match name.as_str() {
            "swap" => swaps.push(data["id"].as_u64().unwrap()),
            "fault" => faults += 1,
            "lost" => lost += data["events"].as_u64().unwrap(),
            "step" | "skipped" | "log" => others += 1,
            other => assert_eq!(other, "end"),
        }
    }
    assert_eq!((swaps, faults), (Vec::from_iter(0..SWAPS), SWAPS));
    assert!(lost > 0);
    assert_eq!(others + lost, 3 * SWAPS * STEPS_A_SWAP);
}
