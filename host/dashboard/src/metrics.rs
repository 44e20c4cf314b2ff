//! Metrics for Prometheus. Times are counters, so that a rate over any interval is right whenever it is scraped.

use std::sync::atomic::AtomicU64;

use bucketline_telemetry::Totals;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use crate::events::EventStreams;
use crate::models::Model;

pub(crate) const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Labels = Vec<(&'static str, String)>;
/// A metric's name, its help, and how to get its value.
type Metric<Of, Value> = (&'static str, &'static str, fn(&Of) -> Value);

const COUNTERS: [Metric<Totals, f64>; 7] = [
    ("steps", "Steps that have ended", |totals| totals.steps as f64),
    ("skipped_steps", "Steps that a loss scaler skipped", |totals| totals.skipped_steps as f64),
    ("policy_faults", "Failures of a policy", |totals| totals.faults as f64),
    ("step_seconds", "Time from one backward to the next", |totals| totals.step_us / 1e6),
    ("backward_seconds", "Time in backward's own work", |totals| totals.backward_us / 1e6),
    ("exposed_seconds", "Time waiting for reduction after backward", |totals| totals.exposed_us / 1e6),
    ("communication_seconds", "Time that buckets spent transferring", |totals| totals.communication_us / 1e6),
];

const GAUGES: [Metric<Model, Option<f64>>; 2] = [
    ("loss_scale", "The latest loss scale", |model| model.archive.totals().loss_scale.map(f64::from)),
    ("stalled", "1 if the job is stalled, else 0", |model| Some(model.archive.status().stalled.into())),
];

pub(crate) fn text(models: &[Model], streams: &EventStreams) -> String {
    let mut registry = Registry::with_prefix("bucketline");
    let labels = |model: &Model| vec![("model", model.number.to_string()), ("name", model.name.clone())];
    let totals = Vec::from_iter(models.iter().map(|model| (labels(model), model.archive.totals())));
    for (name, help, value) in COUNTERS {
        let family = Family::<Labels, Counter<f64, AtomicU64>>::default();
        for (labels, totals) in &totals {
            family.get_or_create(labels).inc_by(value(totals));
        }
        registry.register(name, help, family);
    }
    for (name, help, value) in GAUGES {
        let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        for (model, value) in models.iter().filter_map(|model| Some((model, value(model)?))) {
            family.get_or_create(&labels(model)).set(value);
        }
        registry.register(name, help, family);
    }
    let plans = Family::<Labels, Gauge>::default();
    for model in models {
        let plan = model.archive.latest_plan();
        let policies = vec![("bucketing", plan.bucketing.clone()), ("reduction", plan.reduction.clone())];
        plans.get_or_create(&[labels(model), policies].concat()).set(plan.version as i64);
    }
    registry.register("plan_version", "The plan that holds now", plans);
    registry.register("event_clients", "Clients that follow events", ConstGauge::new(streams.clients() as i64));
    registry.register("lost_events", "Events that slow clients lost", ConstCounter::new(streams.lost()));

    let mut text = String::new();
    encode(&mut text, &registry).expect("writing to a string cannot fail");
    text
}
