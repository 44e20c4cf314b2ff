//! A *review* is a call that the bucketing policy asked for. It has timings, and runs beside training on rank 0.

use std::sync::Arc;

use bucketline_collectives::Pending;

use super::blueprint::Blueprint;
use super::control::Snapshot;
use super::recent::{Recent, Tally};
use super::running::{Brief, Grouping, Policies, Running, Unusable};
use crate::journal::Journal;
use crate::{Bucketing, Monitor, Result};

/// The most steps whose timings a policy is told.
const MAX_TIMED_STEPS: usize = 32;

/// The answer of a review that did not leave the buckets as they were.
pub struct Revision {
    pub grouping: Result<Grouping, Unusable>,
    /// With its recipes, if the grouping is usable.
    pub blueprint: Option<Result<Blueprint, Unusable>>,
    /// The plan that `blueprint` was made beside; after another, it must be made again.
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
    /// Notes that a step runs under a plan's version, and collects an answer that has come. It never waits.
    pub fn poll(&mut self, now: (u64, u64)) {
        if self.since.is_none_or(|(_, version)| version != now.1) {
            self.since = Some(now);
        }
        if let State::Asking(answer) = &self.state
            && answer.is_done()
        {
            let revision = answer.take().unwrap_or_else(|error| {
                log::error!("step {}: the plan stays as it is, as planning failed: {error}", now.0);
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
        journal: &Arc<Journal>,
        tallies: Vec<Tally>,
    ) -> Result<()> {
        let Some((first, version)) = self.since.filter(|&(_, version)| now.version == Some(version)) else {
            return Ok(());
        };
        let mut steps = journal.monitor.steps(MAX_TIMED_STEPS);
        steps.retain(|record| record.step >= first && record.plan_version == version);
        let (Policies { bucketing, reduction }, journal) = (policies.clone(), Arc::clone(journal));
        let ask = move || {
            let brief = Brief { known: &now.known, before: &now.blueprint, journal: &journal, step };
            let grouping = brief.grouping(bucketing.as_ref(), Some(&Recent { tallies, steps }));
            if grouping.as_ref().is_ok_and(|grouping| grouping.groups == now.blueprint.groups) {
                return None;
            }
            let blueprint = grouping.as_ref().ok().map(|grouping| brief.blueprint(grouping, reduction.as_ref()));
            // The host's own recipes may have split the buckets that hold, and then split these alike.
            let is_same = matches!(&blueprint, Some(Ok(blueprint)) if blueprint.groups == now.blueprint.groups);
            (!is_same).then_some(Revision { grouping, blueprint, beside_version: version })
        };
        *self = Self { state: State::Asking(Pending::spawn(ask)?), since: Some((step, version)) };
        Ok(())
    }

    /// If a revision is waiting, the codec that its plan needs.
    pub fn waiting_codec(&self) -> Option<Option<String>> {
        let State::Answered(revision) = &self.state else { return None };
        Some(revision.blueprint.iter().flatten().find_map(|blueprint| blueprint.codec.clone()))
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
