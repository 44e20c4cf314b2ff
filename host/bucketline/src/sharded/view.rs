//! Shows the reducer between replicas, which knows only shards, in terms of the whole model's groups.

use std::collections::HashMap;
use std::sync::Arc;

use bucketline_core::{
    BucketRecord, DType, ExpectedLoss, Layout, LogLevel, LogRecord, Parameter, PlanRecord, Preview, Recipe, Refusal,
    Steering, SwapRecord, SwapRequest,
};
use bucketline_runtime::Reducer;
use bucketline_telemetry::{Event, Monitor};

use super::Leg;
use super::buckets::{BUCKETING, FIXED, Groups};
use super::timeline::LegTimes;

/// A device's times come at most this many steps late.
const RECENT_STEPS: usize = 4;

#[derive(Clone)]
pub struct View {
    /// The plan without a policy.
    plain: Arc<PlanRecord>,
    group_of: Arc<HashMap<String, usize>>,
}

impl View {
    pub fn new(parameters: &[Parameter], groups: &Groups) -> Self {
        let by_name: HashMap<_, _> = parameters.iter().map(|each| (&each.name, each)).collect();
        let bucket = |names: &Vec<String>| {
            let members = Vec::from_iter(names.iter().filter_map(|name| by_name.get(name)));
            let trained = Vec::from_iter(members.iter().copied().filter(|each| each.trainable));
            // A frozen group is still gathered.
            let listed = if trained.is_empty() { &members } else { &trained };
            BucketRecord {
                parameters: listed.iter().map(|each| each.name.clone()).collect(),
                bytes: trained.iter().map(|each| each.bytes() as u64).sum(),
                dtype: listed.first().map_or(DType::F32, |each| each.dtype),
                layout: Layout::Dense,
                recipe: Recipe::default(),
                tail: false,
            }
        };
        let buckets = groups.iter().map(bucket).collect();
        let plain = PlanRecord { version: 0, bucketing: BUCKETING.into(), reduction: "mean".into(), buckets };
        let numbered = groups.iter().enumerate().flat_map(|(at, all)| all.iter().map(move |name| (name.clone(), at)));
        Self { plain: plain.into(), group_of: Arc::new(numbered.collect()) }
    }

    fn group_of(&self, bucket: &BucketRecord) -> Option<usize> {
        self.group_of.get(bucket.parameters.first()?).copied().filter(|_| !bucket.tail)
    }

    fn plan(&self, of_leg: &PlanRecord) -> PlanRecord {
        let mut plan =
            PlanRecord { version: of_leg.version, reduction: of_leg.reduction.clone(), ..(*self.plain).clone() };
        for bucket in &of_leg.buckets {
            self.group_of(bucket).inspect(|&group| plan.buckets[group].recipe = bucket.recipe);
        }
        plan
    }

    /// The whole model's monitor, which hears all that the `leg` says of plans and policies.
    pub fn monitor(&self, leg: Option<&Reducer>) -> Arc<Monitor> {
        let Some(theirs) = leg.map(Reducer::monitor) else { return Monitor::new((*self.plain).clone()).into() };
        let monitor = Arc::new(Monitor::new(self.plan(&theirs.plan())));
        let earlier = theirs.swaps().into_iter().map(Event::Swap).chain(theirs.log().into_iter().map(Event::Log));
        earlier.for_each(|event| monitor.publish(event));
        let (view, ours) = (self.clone(), Arc::downgrade(&monitor));
        theirs.listen(move |event, _| match (ours.upgrade(), event) {
            (Some(ours), Event::Plan(plan)) => ours.publish(Event::Plan(view.plan(plan).into())),
            (Some(ours), Event::Swap(_) | Event::Fault(_) | Event::Log(_)) => ours.publish(event.clone()),
            _ => {}
        });
        monitor
    }

    pub fn steering(&self, leg: Leg<'_>) -> Arc<dyn Steering> {
        let not_first = || "rank 0 is not the first of its replicas in this model's mesh".to_owned();
        let leg = leg.map_err(str::to_owned).and_then(|leg| leg.steering().ok_or_else(not_first));
        Arc::new(LegSteering { view: self.clone(), leg })
    }

    /// The version of the plan that `step` ran under, and what the `leg` did for each group then. If a device has not
    /// told that yet, the latest step that is known stands in.
    pub fn legs(&self, leg: Option<&Reducer>, step: u64) -> (u64, Vec<LegTimes>) {
        let mut legs = vec![LegTimes::default(); self.plain.buckets.len()];
        let Some(leg) = leg else { return (0, legs) };
        let Some(record) = leg.monitor().steps(RECENT_STEPS).into_iter().rfind(|record| record.step <= step) else {
            return (leg.monitor().plan().version, legs);
        };
        let (plan, ranks) = (leg.monitor().archive().plan(record.plan_version), record.ranks.len() as u64);
        let (buckets, own) = (plan.iter().flatten().flat_map(|plan| &plan.buckets), &record.ranks[leg.rank()]);
        for (bucket, timing) in buckets.zip(&own.buckets) {
            let Some(times) = self.group_of(bucket).map(|group| &mut legs[group]) else { continue };
            times.us += timing.end_us.saturating_sub(timing.start_us);
            times.bytes_sent += timing.bytes_sent;
            times.bytes_saved += (2 * (ranks - 1) * bucket.bytes / ranks) as i64 - timing.bytes_sent as i64;
            times.error = times.error.or(timing.error);
        }
        (record.plan_version, legs)
    }
}

pub fn warning(step: u64, rank: usize, text: String) -> Event {
    Event::Log(LogRecord { step, rank, policy: "bucketline".into(), level: LogLevel::Warn, text }.into())
}

struct LegSteering {
    view: View,
    /// Or why there is none.
    leg: Result<Arc<dyn Steering>, String>,
}

impl LegSteering {
    fn leg_for(&self, request: &SwapRequest) -> Result<&dyn Steering, Refusal> {
        if request.bucketing.as_ref().is_some_and(|choice| choice.name != BUCKETING) {
            return Err(Refusal::Conflict(FIXED.into()));
        }
        self.leg.as_deref().map_err(|cause| Refusal::Conflict(cause.clone()))
    }
}

impl Steering for LegSteering {
    fn preview(&self, request: &SwapRequest) -> Result<Preview, Refusal> {
        let Preview { plan, losses } = self.leg_for(request)?.preview(request)?;
        let of_group =
            |loss: ExpectedLoss| Some(ExpectedLoss { bucket: self.view.group_of(&plan.buckets[loss.bucket])?, ..loss });
        Ok(Preview { losses: losses.into_iter().filter_map(of_group).collect(), plan: self.view.plan(&plan) })
    }

    fn propose(&self, request: &SwapRequest) -> Result<Arc<SwapRecord>, Refusal> {
        self.leg_for(request)?.propose(request)
    }
}
