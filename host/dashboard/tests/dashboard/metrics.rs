//! The metrics for Prometheus.

use std::sync::Arc;

use bucketline_core::{BucketTiming, DType, Layout, PlanRecord, RankTiming, StepRecord};
use bucketline_telemetry::{Event, Monitor};

use crate::records::{fault, plan, step};
use crate::support::{VIEW_TOKEN, serve_one_model};

#[test]
fn metrics_count_the_run_and_keep_names_inside_their_labels() {
    let (dashboard, monitor, client) = serve_one_model();
    let other = Arc::new(Monitor::new(PlanRecord { bucketing: "a\\\"} 1\nb".into(), ..plan(5) }));
    dashboard.add_model(1, "x\"\n# EOF", &other, &client.steering());
    (0..4).for_each(|number| monitor.publish(step(number, 0, 1)));
    [Event::Skipped(1), Event::Skipped(1), Event::Fault(Arc::new(fault()))]
        .into_iter()
        .for_each(|e| monitor.publish(e));
    let _viewer = client.follow();

    let text = client.send_as(VIEW_TOKEN, "GET", "/metrics").into_body().read_to_string().unwrap();
    for line in [
        r#"bucketline_steps_total{model="0",name="Net"} 4.0"#,
        r#"bucketline_skipped_steps_total{model="0",name="Net"} 1.0"#,
        r#"bucketline_policy_faults_total{model="0",name="Net"} 1.0"#,
        r#"bucketline_exposed_seconds_total{model="0",name="Net"} 0.00008"#,
        r#"bucketline_plan_version{model="1",name="x\"\n# EOF",bucketing="a\\\"} 1\nb",reduction="mean"} 5"#,
        "bucketline_event_clients 1",
    ] {
        assert!(text.lines().any(|found| found == line), "{line} is not in {text}");
    }
    assert_eq!(client.send("GET", "/metrics", None).unwrap().status(), 401);
}

/// Users' alerts depend on these, so none may change or go.
#[test]
fn metrics_keep_their_names_and_types() {
    let (_dashboard, monitor, client) = serve_one_model();
    let mut lossy = plan(0);
    (lossy.buckets[0].layout, lossy.buckets[0].recipe.wire) = (Layout::Dense, Some(DType::BF16));
    monitor.publish(Event::Plan(Arc::new(lossy)));
    let buckets = vec![BucketTiming { error: Some(0.5), norm: Some(2.0), ..BucketTiming::default() }];
    let ranks = vec![RankTiming { buckets, skipped_batch: true, ..RankTiming::default() }];
    monitor.publish(Event::Step(Arc::new(StepRecord { loss_scale: Some(8.0), ranks, ..StepRecord::default() })));
    let text = client.get("/metrics").into_body().read_to_string().unwrap();
    let expected = [
        "steps counter",
        "skipped_steps counter",
        "policy_faults counter",
        "step_seconds counter",
        "backward_seconds counter",
        "exposed_seconds counter",
        "communication_seconds counter",
        "wait_before_seconds counter",
        "sent_bytes counter",
        "skipped_batches counter",
        "nonfinite_steps counter",
        "replica_differences counter",
        "loss_scale gauge",
        "stalled gauge",
        "gradient_norm gauge",
        "bucket_gradient_norm gauge",
        "bucket_saved_bytes gauge",
        "bucket_error gauge",
        "findings gauge",
        "plan_version gauge",
        "event_clients gauge",
        "lost_events counter",
    ];
    assert_eq!(Vec::from_iter(text.lines().filter_map(|line| line.strip_prefix("# TYPE bucketline_"))), expected);
}
