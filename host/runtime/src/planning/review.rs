//! A *review* is a call that the bucketing policy asked for. It has timings, and runs beside training on rank 0.

use std::sync::Arc;

use bucketline_collectives::Pending;
use bucketline_core::Bucketing;
use bucketline_core::plan::{ArrivalTotals, PlanSpec, Recent};
use bucketline_telemetry::Monitor;

use super::control::Snapshot;
use super::running::{Grouping, PlanInputs, Policies, Running, Unusable};
use crate::Result;
use crate::policy_log::PolicyLog;

/// The most steps whose timings a policy is told.
const MAX_TIMED_STEPS: usize = 32;

/// The answer of a review that did not leave the buckets as they were.
pub struct Revision {
    pub grouping: Result<Grouping, Unusable>,
    /// With its recipes, if the grouping is usable.
    pub spec: Option<Result<PlanSpec, Unusable>>,
    /// The plan that `spec` was made beside; after another, it must be made again.
    pub beside_version: u64,
}

#[derive(Default)]
enum State {
    #[default]
    Idle,
    Asking(Pending<Option<Revision>>),
    Answered(Box<Revision>),
}

#[derive(Default)]
pub struct Review {
    state: State,
    /// The first step that the next review will be told of, and the plan that it ran under.
    since: Option<(u64, u64)>,
}

impl Review {
    /// Notes that `step` runs under plan `version`, and collects an answer that has come. It never waits.
    pub fn poll(&mut self, step: u64, version: u64) {
        if self.since.is_none_or(|(_, before)| before != version) {
            self.since = Some((step, version));
        }
        if let State::Asking(answer) = &self.state
            && answer.is_done()
        {
            let revision = answer.take().unwrap_or_else(|error| {
                log::error!("step {step}: the plan stays as it is, as planning failed: {error}");
                None
            });
            self.state = revision.map_or(State::Idle, |revision| State::Answered(revision.into()));
        }
    }

    /// Whether `policy` is to be asked once `step` has ended.
    pub fn is_due(&self, step: u64, policy: &Running<dyn Bucketing>, monitor: &Monitor) -> bool {
        let (State::Idle, Some((first, _))) = (&self.state, self.since) else { return false };
        let Some(wanted) = policy.again_after() else { return false };
        // A device's timings come late. This step's close brings one more.
        let timed = || monitor.steps(1).first().map_or(0, |latest| latest.step + 1) + 1;
        let end = first + u64::from(wanted);
        step + 1 >= end && timed() >= end
    }

    /// Asks the policies on another thread, before `step`, unless the plan has changed since [`Review::is_due`].
    pub fn start(
        &mut self,
        step: u64,
        now: Arc<Snapshot>,
        policies: &Policies,
        log: &Arc<PolicyLog>,
        totals: Vec<ArrivalTotals>,
    ) -> Result<()> {
        let Some((first, version)) = self.since.filter(|&(_, version)| now.version == Some(version)) else {
            return Ok(());
        };
        let mut steps = log.monitor.steps(MAX_TIMED_STEPS);
        steps.retain(|record| record.step >= first && record.plan_version == version);
        let (Policies { bucketing, reduction }, log) = (policies.clone(), Arc::clone(log));
        let ask = move || {
            let inputs = PlanInputs { known: &now.known, before: &now.spec, log: &log, step };
            let grouping = inputs.grouping(bucketing.as_ref(), Some(&Recent { totals, steps }));
            if grouping.as_ref().is_ok_and(|grouping| grouping.groups == now.spec.groups) {
                return None;
            }
            let spec = grouping.as_ref().ok().map(|grouping| inputs.spec(grouping, reduction.as_ref()));
            // The host's own recipes may have split the buckets that hold, and then split these alike.
            let is_same = matches!(&spec, Some(Ok(spec)) if spec.groups == now.spec.groups);
            (!is_same).then_some(Revision { grouping, spec, beside_version: version })
        };
        *self = Self { state: State::Asking(Pending::spawn(ask)?), since: Some((step, version)) };
        Ok(())
    }

    /// If a revision is waiting, the codec that its plan needs.
    pub fn waiting_codec(&self) -> Option<Option<String>> {
        let State::Answered(revision) = &self.state else { return None };
        Some(revision.spec.iter().flatten().find_map(|spec| spec.codec.clone()))
    }

    pub fn take_revision(&mut self) -> Option<Revision> {
        let State::Answered(revision) = std::mem::take(&mut self.state) else { return None };
        Some(*revision)
    }

    /// Drops the answer, as the parameters have changed. It waits for a call that is under way, so that the policy gets
    /// its calls in order.
    pub fn call_off(&mut self) -> Result<()> {
        if let State::Asking(answer) = std::mem::take(self).state {
            answer.wait(std::time::Duration::MAX)?;
        }
        Ok(())
    }
}
