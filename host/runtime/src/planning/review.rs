//! A *review* is a call that a policy asked for. It has timings, and runs beside training on rank 0.

use std::sync::Arc;

use bucketline_collectives::Pending;
use bucketline_core::plan::{ArrivalTotals, PlanSpec, Recent, Reports};
use bucketline_telemetry::Monitor;

use super::control::Snapshot;
use super::running::{Grouping, PlanInputs, Policies, Running, Unusable};
use crate::Result;
use crate::policy_log::PolicyLog;

/// The most steps whose timings a policy is told.
const MAX_TIMED_STEPS: usize = 32;

/// The answer of a review that did not leave the plan as it was.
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
    /// The plan that the timed steps run under.
    version: Option<u64>,
    /// For the bucketing and the reduction policy: the first step that it will be told of, and whether it is due.
    since: [u64; 2],
    is_due: [bool; 2],
}

impl Review {
    /// Notes that `step` runs under plan `version`, and collects an answer that has come. It never waits.
    pub fn poll(&mut self, step: u64, version: u64) {
        if self.version.replace(version) != Some(version) {
            self.since = [step; 2];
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

    /// Whether one of `policies` is to be asked once `step` has ended.
    pub fn is_due(&mut self, step: u64, policies: &Policies, monitor: &Monitor) -> bool {
        if !matches!(self.state, State::Idle) {
            return false;
        }
        let wanted = [
            policies.bucketing.as_ref().and_then(Running::again_after),
            policies.reduction.as_ref().and_then(Running::again_after),
        ];
        // A device's timings come late. This step's close brings one more.
        let timed = || monitor.steps(1).first().map_or(0, |latest| latest.step + 1) + 1;
        let has_come = |end: u64| step + 1 >= end && timed() >= end;
        self.is_due =
            [0, 1].map(|role| wanted[role].is_some_and(|steps| has_come(self.since[role] + u64::from(steps))));
        self.is_due.contains(&true)
    }

    /// Asks the policies on another thread, before `step`, unless the plan has changed since [`Review::is_due`].
    pub fn start(
        &mut self,
        step: u64,
        now: Arc<Snapshot>,
        policies: &Policies,
        log: &Arc<PolicyLog>,
        totals: Vec<ArrivalTotals>,
        reports: &mut Reports,
    ) -> Result<()> {
        let Some(version) = self.version.filter(|_| now.version == self.version) else { return Ok(()) };
        let [for_bucketing, for_reduction] = [0, 1].map(|role| {
            let first = self.is_due[role].then(|| std::mem::replace(&mut self.since[role], step))?;
            let mut steps = log.monitor.steps(MAX_TIMED_STEPS);
            steps.retain(|record| record.step >= first && record.plan_version == version);
            let reports = if role == 1 { std::mem::take(reports) } else { Reports::default() };
            Some(Recent { totals: totals.clone(), steps, reports })
        });
        let (Policies { bucketing, reduction }, log) = (policies.clone(), Arc::clone(log));
        let ask = move || {
            let inputs = PlanInputs { known: &now.known, before: &now.spec, log: &log, step };
            let regroup = |recent| inputs.grouping(bucketing.as_ref(), Some(recent));
            let grouping = for_bucketing.as_ref().map_or_else(|| Ok(inputs.kept_grouping()), regroup);
            if for_reduction.is_none() && grouping.as_ref().is_ok_and(|grouping| grouping.groups == now.spec.groups) {
                return None;
            }
            let spec = grouping
                .as_ref()
                .ok()
                .map(|grouping| inputs.spec(grouping, reduction.as_ref(), for_reduction.as_ref()));
            // The host's own recipes may have split the buckets that hold, and then split these alike.
            let is_same = matches!(&spec, Some(Ok(spec)) if spec.reduces_as(&now.spec));
            (!is_same).then_some(Revision { grouping, spec, beside_version: version })
        };
        self.state = State::Asking(Pending::spawn(ask)?);
        Ok(())
    }

    /// A policy has been replaced. The bucketing policy's answer still counts, unless it `is_bucketing` itself.
    pub fn forget(&mut self, is_bucketing: bool) {
        if is_bucketing || !self.is_due[0] {
            *self = Self::default();
        }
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
