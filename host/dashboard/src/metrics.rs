//! Metrics for Prometheus. Times are counters, so that a rate over any interval is right whenever it is scraped.

use std::sync::atomic::AtomicU64;

use bucketline_telemetry::{RecordError, Totals, Window};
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

const COUNTERS: [Metric<Totals, f64>; 12] = [
    ("steps", "Steps that have ended", |totals| totals.steps as f64),
    ("skipped_steps", "Steps that a loss scaler skipped", |totals| totals.skipped_steps as f64),
    ("policy_faults", "Failures of a policy", |totals| totals.faults as f64),
    ("step_seconds", "Time from one step's end to the next", |totals| totals.step_us / 1e6),
    ("backward_seconds", "Time in backward's own work", |totals| totals.backward_us / 1e6),
    ("exposed_seconds", "Time waiting for reduction after backward", |totals| totals.exposed_us / 1e6),
    ("communication_seconds", "Time that buckets spent transferring", |totals| totals.communication_us / 1e6),
    ("wait_before_seconds", "Time in collectives before backward", |totals| totals.wait_before_us / 1e6),
    ("sent_bytes", "Bytes that a rank sent for the buckets", |totals| totals.bytes_sent),
    ("skipped_batches", "Batches that a rank skipped", |totals| totals.skipped_batches as f64),
    ("nonfinite_steps", "Steps with an infinite or NaN gradient and no loss scaler", |totals| {
        totals.nonfinite_steps as f64
    }),
    ("replica_differences", "Steps in which the replicas differed", |totals| totals.replica_differences as f64),
];

const GAUGES: [Metric<Model, Option<f64>>; 2] = [
    ("loss_scale", "The latest loss scale", |model| model.archive.totals().loss_scale.map(f64::from)),
    ("stalled", "1 if the job is stalled, else 0", |model| Some(model.archive.status().stalled.into())),
];

/// A device measures norms in only one step of so many.
const STEPS_WITH_NORMS: usize = 8;

type Gauges = Family<Labels, Gauge<f64, AtomicU64>>;

fn labels(model: &Model) -> Labels {
    vec![("model", model.number.to_string()), ("name", model.name.clone())]
}

/// The gauges with a further label: a rank, a bucket or a kind of finding.
fn register_details(registry: &mut Registry, models: &[Model]) -> Result<(), RecordError> {
    let [norms, bucket_norms, saved, errors, findings]: [Gauges; 5] = Default::default();
    for model in models {
        let gauge = |family: &Gauges, key, label: &dyn ToString| {
            family.get_or_create_owned(&[labels(model), vec![(key, label.to_string())]].concat())
        };
        let steps = model.archive.steps(Window { last: STEPS_WITH_NORMS, until: u64::MAX }, usize::MAX)?;
        if let Some(step) = steps.iter().rfind(|step| step.ranks.iter().any(|rank| rank.gradient_norm().is_some())) {
            let ranks = Vec::from_iter(step.ranks.iter().filter_map(|rank| Some((rank, rank.gradient_norm()?))));
            for (rank, norm) in &ranks {
                gauge(&norms, "rank", &rank.rank).set(*norm);
                for (bucket, norm) in rank.buckets.iter().enumerate().filter_map(|(at, each)| Some((at, each.norm?))) {
                    gauge(&bucket_norms, "bucket", &bucket).inc_by(f64::from(norm) / ranks.len() as f64);
                }
            }
        }
        let Some(summary) = model.archive.latest_summary(u64::MAX)? else { continue };
        for row in &summary.buckets {
            row.bytes_saved.inspect(|&bytes| _ = gauge(&saved, "bucket", &row.bucket).set(bytes));
            row.error.inspect(|&error| _ = gauge(&errors, "bucket", &row.bucket).set(error));
        }
        summary.findings.iter().for_each(|finding| _ = gauge(&findings, "kind", &finding.kind).inc());
    }
    registry.register("gradient_norm", "The latest norm of a rank's gradient", norms);
    registry.register("bucket_gradient_norm", "The latest norm of a bucket's gradients", bucket_norms);
    registry.register("bucket_saved_bytes", "The bytes that a lossy bucket saves a rank in a step", saved);
    registry.register("bucket_error", "The relative error of a lossy bucket", errors);
    registry.register("findings", "Findings in the summary", findings);
    Ok(())
}

pub(crate) fn text(models: &[Model], streams: &EventStreams) -> Result<String, RecordError> {
    let mut registry = Registry::with_prefix("bucketline");
    let totals = Vec::from_iter(models.iter().map(|model| (labels(model), model.archive.totals())));
    for (name, help, value) in COUNTERS {
        let family = Family::<Labels, Counter<f64, AtomicU64>>::default();
        for (labels, totals) in &totals {
            family.get_or_create(labels).inc_by(value(totals));
        }
        registry.register(name, help, family);
    }
    for (name, help, value) in GAUGES {
        let family = Gauges::default();
        for (model, value) in models.iter().filter_map(|model| Some((model, value(model)?))) {
            family.get_or_create(&labels(model)).set(value);
        }
        registry.register(name, help, family);
    }
    register_details(&mut registry, models)?;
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
    Ok(text)
}
