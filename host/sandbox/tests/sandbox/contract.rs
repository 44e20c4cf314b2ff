//! What passes between host and guest, and what lasts from call to call.

use bucketline_core::DType::{BF16, F32};
use bucketline_core::{BucketFacts, ModelFacts, StepFacts};
use serde_json::json;

use crate::support::{
    MISFIT, ONE_EACH, assert_mentions, dense, fault, faulted, load, misfit, refusal, sparse, uniform,
};

#[test]
fn a_users_policy_plans_by_its_config() {
    let mut policy = load(ONE_EACH, json!({ "reverse": true })).unwrap();
    assert_eq!(policy.plan(&uniform(3, 4)).unwrap(), [[2], [1], [0]]);
}

#[test]
fn the_guest_sees_every_fact() {
    let mut first = dense(BF16, 0);
    first.parameter.name = "head.größe".into();
    first.parameter.shape = vec![2, 3];
    first.arrival_us = Some(17);
    let model = ModelFacts {
        parameters: vec![first, sparse(F32, 8), dense(F32, 4), dense(BF16, 2)],
        ranks: 6,
        hosts: 3,
        timed_steps: Vec::new(),
    };
    assert_eq!(
        refusal(&mut misfit("report-facts"), &model),
        "6 ranks on 3 hosts; \
         head.größe [2, 3] bfloat16 cpu bytes=12 sparse=false kind=0 arrival=Some(17); \
         weight [2] float32 cpu bytes=8 sparse=true kind=1 arrival=None; \
         weight [1] float32 cpu bytes=4 sparse=false kind=2 arrival=None; \
         weight [1] bfloat16 cpu bytes=2 sparse=false kind=0 arrival=None"
    );
}

#[test]
fn asking_about_a_missing_parameter_is_a_fault() {
    assert_mentions(fault(&mut misfit("ask-out-of-range")), &["parameter 3", "only 3"]);
}

#[test]
fn a_wrong_plan_is_left_for_the_reducer_to_judge() {
    let plan = |behaviour| misfit(behaviour).plan(&uniform(2, 4)).unwrap();
    assert_eq!(plan("drop"), [[0]]);
    assert_eq!(plan("repeat"), [[0], [1], [0]]);
    assert_eq!(plan("out-of-range"), [[0], [1], [2]]);
    assert_eq!(plan("one-bucket"), [[0, 1]]);
}

#[test]
fn state_outlasts_a_refusal() {
    let mut policy = load(MISFIT, json!({ "behaviour": "refuse", "on_call": 1 })).unwrap();
    assert_eq!(refusal(&mut policy, &uniform(1, 4)), "told to refuse");
    assert_eq!(policy.plan(&uniform(1, 4)).unwrap(), [[0]]);
}

#[test]
fn a_trap_quotes_the_panic_and_the_next_plan_starts_afresh() {
    let mut policy = load(MISFIT, json!({ "behaviour": "trap", "on_call": 2 })).unwrap();
    for _instance in 0..2 {
        assert_eq!(policy.plan(&uniform(2, 4)).unwrap(), [[0], [1]]);
        assert_mentions(fault(&mut policy), &["told to trap", "misfit/src/lib.rs", "\n    at misfit::"]);
    }
}

#[test]
fn a_policy_is_told_the_timings_and_may_ask_for_more() {
    let mut facts = uniform(2, 4);
    assert_eq!(refusal(&mut misfit("report-timings"), &facts), "usage=None bucket=None; usage=None bucket=None; ");
    (facts.parameters[1].usage, facts.parameters[1].bucket) = (Some(0.25), Some(0));
    let buckets = vec![BucketFacts { ready_us: 3, transfer_us: 4, bytes_sent: 5 }];
    facts.timed_steps = [1, 6].map(|us| StepFacts { backward_us: us, exposed_us: 2, buckets: buckets.clone() }).into();
    let expected = "usage=None bucket=None; usage=Some(0.25) bucket=Some(0); 1+2 [3, 4, 5]; 6+2 [3, 4, 5]; ";
    assert_eq!(refusal(&mut misfit("report-timings"), &facts), expected);
    assert_mentions(faulted(misfit("ask-for-an-untimed-bucket").plan(&facts)), &["timed bucket", "only 1"]);

    let mut policy = load(MISFIT, json!({ "behaviour": "refuse", "on_call": 2, "again_after": 7 })).unwrap();
    let requests = [(); 2].map(|()| (policy.plan(&facts).is_ok(), policy.again_after()));
    assert_eq!(requests, [(true, Some(7)), (false, None)]);
}
