//! The dashboard and the run record.

use std::fs;

use bucketline::{Reducer, isolate_compiler};
use serde_json::Value;
use ureq::Agent;
use ureq::http::Request;

use crate::support::{
    ONE_EACH, PATIENCE, assert_fails, assert_step_works, buckets, join, on_processes, on_ranks, scratch, two_parameters,
};

fn request(reducer: &Reducer, method: &str, path: &str, body: &[u8]) -> (u16, Value) {
    let (page, token) = reducer.dashboard_url().unwrap().split_once("#token=").unwrap();
    let request = Request::builder().method(method).uri(format!("{page}api/v1/{path}"));
    let agent = Agent::config_builder().proxy(None).http_status_as_error(false).timeout_global(Some(PATIENCE)).build();
    let request = request.header("Authorization", format!("Bearer {token}")).body(body).unwrap();
    let answer = agent.new_agent().run(request).unwrap();
    (answer.status().as_u16(), serde_json::from_reader(answer.into_body().into_reader()).unwrap())
}

#[test]
fn rank_0_serves_and_records_every_ranks_steps() {
    on_ranks(|group| {
        let path = scratch().join("run.jsonl");
        let mut reducer = two_parameters(group).name("Pair").dashboard("127.0.0.1:0").record(&path).build().unwrap();
        (0..3).for_each(|_| assert_step_works(&mut reducer, group));
        if group.rank() != 0 {
            return assert_eq!((reducer.dashboard_url(), reducer.record_path()), (None, None));
        }
        assert!(request(&reducer, "GET", "models", b"").1.to_string().contains("Pair"));
        let (_, steps) = request(&reducer, "GET", "models/0/steps?last=1", b"");
        assert_eq!((&steps[0]["step"], &steps[0]["ranks"][2]["rank"]), (&2.into(), &2.into()));
        let (status, refusal) = request(&reducer, "PUT", "policies/mine", &fs::read(ONE_EACH).unwrap());
        assert!(status == 409 && refusal.to_string().contains("isolate_compiler"), "{refusal}");

        assert_eq!(reducer.record_path(), Some(&*path));
        drop(reducer);
        let record = fs::read_to_string(path).unwrap();
        assert_eq!(record.lines().filter(|line| line.starts_with("{\"step\"")).count(), 3);
        assert!(record.contains("Pair") && record.ends_with("{\"end\":{}}\n"));
    });
}

#[test]
fn an_uploaded_policy_is_swapped_in_while_training() {
    on_processes(|rank| {
        isolate_compiler().unwrap();
        let group = join();
        let mut reducer = two_parameters(&group).dashboard("127.0.0.1:0").build().unwrap();
        assert_step_works(&mut reducer, &group);
        if rank == 0 {
            let (wasm, swap) = (fs::read(ONE_EACH).unwrap(), br#"{"bucketing": {"name": "mine"}}"#);
            for (path, body) in [("policies/mine", &wasm[..]), ("models/0/policy", swap)] {
                let (status, answer) = request(&reducer, "PUT", path, body);
                assert!(status < 300, "{answer}");
            }
        }
        (0..3).for_each(|_| assert_step_works(&mut reducer, &group));
        assert_eq!(reducer.plan().bucketing, "mine");
        assert_eq!(buckets(&reducer), [["b"], ["a"]]);
    });
}

#[test]
fn an_unusable_address_or_path_is_an_error_on_all_ranks() {
    on_ranks(|group| {
        assert_fails(two_parameters(group).dashboard("no port").build(), "Invalid", "cannot start the dashboard");
        fs::write(scratch().join("file"), "").unwrap();
        assert_fails(two_parameters(group).record(scratch().join("file/run.jsonl")).build(), "Invalid", "run.jsonl");
    });
}
