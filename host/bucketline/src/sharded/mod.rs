//! A model that a framework shards and reduces by itself, as FSDP2 does.
//!
//! Each of the framework's groups of parameters is shown as a bucket. Where the shards are replicated, the ranks that
//! hold the same shard have a [`Reducer`] for the leg between them. The one that rank 0 belongs to *leads*: it takes the
//! swaps, and the others follow it before the next step.

mod buckets;
mod exchange;
mod timeline;
mod view;

use std::sync::Arc;

use bucketline_collectives::ChannelQueue;
use bucketline_core::checks::{NonFinite, NonFiniteGradient};
use bucketline_core::{JobRecord, Parameter, Steering, StepRecord};
use bucketline_runtime::{Error, Reducer, Result, Selected, Selection, gather_hosts};
use bucketline_telemetry::{Event, Monitor, unix_us};

pub use self::buckets::{Groups, start_between_replicas};
use self::exchange::{Exchange, Message};
pub use self::timeline::{GroupTimes, StepTimes};
use self::view::View;
use crate::model::{Model, Outlets};

/// One rank's leg between replicas, or why the model has none.
pub type Leg<'a> = Result<&'a mut Reducer, &'a str>;

/// What is said of a sharded model once.
pub struct ShardedSetup {
    /// All of its parameters, with their whole shapes.
    pub parameters: Vec<Parameter>,
    /// The framework's groups of them, in the order of backward.
    pub groups: Groups,
    /// Whether this rank holds the same shards as rank 0.
    pub leads: bool,
    /// Whether the model computes on CUDA devices.
    pub uses_cuda: bool,
}

/// The ranks' exchanges about a sharded model.
pub struct Sharded {
    exchange: Exchange,
    monitor: Arc<Monitor>,
    view: View,
    parameters: Vec<Parameter>,
    /// A dashboard holds it only weakly.
    _steering: Option<Arc<dyn Steering>>,
}

impl Sharded {
    /// A collective call, on a `queue` of all the model's ranks. Only rank 0 calls `choose`, for a reduction policy, and
    /// then `open`. A failure of either is an error on every rank.
    pub fn start(
        name: &str,
        queue: ChannelQueue,
        ShardedSetup { parameters, groups, leads, uses_cuda }: ShardedSetup,
        mut leg: Leg<'_>,
        choose: Option<impl FnOnce() -> Result<Selected, String>>,
        open: impl FnOnce() -> Result<Outlets, String>,
    ) -> Result<(Model, Self)> {
        let (queue, view) = (Arc::new(queue), View::new(&parameters, &groups));
        let mut exchange = Exchange::new(Arc::clone(&queue), leads, leg.as_deref().ok());
        if exchange.rank_0_says(choose.is_some())? {
            exchange.set_policy(reborrow(&mut leg), || choose.map_or(Err(String::new()), |choose| choose()))?;
        }
        let opened = if queue.rank() == 0 { open() } else { Ok(Outlets::default()) };
        if let Some(cause) = exchange.rank_0_says(opened.as_ref().err().cloned())? {
            return Err(refused(cause));
        }
        let monitor = view.monitor(leg.as_deref().ok());
        monitor.describe_job(JobRecord { started_unix_us: unix_us(), hosts: queue.run(gather_hosts)?, uses_cuda });
        let steering = (queue.rank() == 0).then(|| view.steering(leg));
        let model = Model::show(name, queue, &monitor, opened.unwrap_or_default(), steering.as_ref())?;
        Ok((model, Self { exchange, monitor, view, parameters, _steering: steering }))
    }

    /// A collective call, between steps. Only rank 0 calls `choose`. A failure is an error on every rank.
    pub fn set_policy(&mut self, leg: Leg<'_>, choose: impl FnOnce() -> Result<Selected, String>) -> Result<()> {
        self.exchange.set_policy(leg, choose)
    }

    /// A collective call, after each step and that of the `leg`. It brings the `times` that this rank has come to know
    /// since the last call. Returns the steps whose gradients have been found to be infinite or NaN.
    pub fn end_step(&mut self, leg: Option<&mut Reducer>, times: &[StepTimes]) -> Result<Vec<NonFinite>> {
        let (mut message, mut records) = (Message::default(), Vec::new());
        for times in times {
            let (step, loss_scale) = (times.step, times.loss_scale);
            let (plan_version, legs) = self.view.legs(leg.as_deref(), step);
            records.push(StepRecord {
                step,
                plan_version,
                loss_scale,
                ended_unix_us: Some(unix_us()),
                ranks: Vec::new(),
            });
            message.timings.push((step, times.lay_out(&legs)));
            let finding = |parameter| NonFiniteGradient { step, parameter, is_scaled: loss_scale.is_some() };
            message.nonfinite.extend(times.first_nonfinite.map(finding));
        }
        let (complete, nonfinite) = self.exchange.end_step(leg, message, records)?;
        complete.into_iter().for_each(|record| self.monitor.publish(Event::Step(Arc::new(record))));
        Ok(NonFinite::of(nonfinite.iter().map(Vec::as_slice), &self.parameters))
    }

    /// Says that the optimizer did not take `step`.
    pub fn note_skipped(&self, step: u64) {
        self.monitor.publish(Event::Skipped(step));
    }

    /// As [`Reducer::publish_nonfinite`].
    pub fn publish_nonfinite(&self, found: &NonFinite, is_dropped: bool) {
        self.monitor.publish(Event::Incident(found.incident(is_dropped).into()));
    }

    /// Shows a warning about `rank` to whoever watches the job.
    pub fn publish_warning(&self, step: u64, rank: usize, text: String) {
        self.monitor.publish(view::warning(step, rank, text));
    }
}

fn reborrow<'a>(leg: &'a mut Leg<'_>) -> Leg<'a> {
    leg.as_deref_mut().map_err(|cause| *cause)
}

fn refused(cause: String) -> Error {
    Error::Trainer(cause.into())
}

fn only_reduction(reduction: Selected) -> Selection {
    Selection { bucketing: None, reduction: Some(reduction) }
}
