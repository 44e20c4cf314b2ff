//! Rank 0's part in planning: it runs the policies and keeps their history.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::blueprint::Blueprint;
use super::candidate::Candidate;
use super::control::{Control, FROZEN};
use super::review::Review;
use super::running::{Brief, Grouping, Policies, Unusable};
use crate::{FaultRecord, Refusal, SwapRecord, SwapState};

pub struct Lead {
    pub control: Arc<Control>,
    pub active: Policies,
    pub review: Review,
    /// Changed entries of the history, which are announced after the plan that they speak of.
    pub unannounced: Vec<SwapRecord>,
}

/// A new plan, and the faults of the policies that were taken out for it.
pub type Redrafted = (Blueprint, Vec<FaultRecord>);

impl Lead {
    /// A plan from the active policies.
    pub fn redraft(&mut self, brief: Brief<'_>, keep_buckets: bool) -> Redrafted {
        let bucketing = self.active.bucketing.as_ref();
        let grouping = if keep_buckets { Ok(brief.kept_grouping()) } else { brief.grouping(bucketing, None) };
        self.complete(brief, grouping, None)
    }

    /// The plan that a review came to, if one waits, for the job as it is now, under plan `version`.
    pub fn revise(&mut self, brief: Brief<'_>, version: u64) -> Option<Redrafted> {
        let revision = self.review.take_revision()?;
        let blueprint = revision.blueprint.filter(|_| revision.beside_version == version);
        Some(self.complete(brief, revision.grouping, blueprint))
    }

    /// Gives `grouping` its recipes, unless `drafted` has them. A policy that has failed is taken out.
    fn complete(
        &mut self,
        brief: Brief<'_>,
        grouping: Result<Grouping, Unusable>,
        drafted: Option<Result<Blueprint, Unusable>>,
    ) -> Redrafted {
        let Policies { bucketing, reduction } = &mut self.active;
        let mut faults = Vec::new();
        let mut note =
            |Unusable { policy, error }| faults.push(FaultRecord { step: brief.step, rank: 0, policy, error });
        let grouping = grouping.unwrap_or_else(|fault| {
            note(fault);
            *bucketing = None;
            brief.fallback_grouping()
        });
        let drafted = drafted.unwrap_or_else(|| brief.blueprint(&grouping, reduction.as_ref()));
        let blueprint = drafted.unwrap_or_else(|fault| {
            note(fault);
            *reduction = None;
            brief.fallback_blueprint(&grouping)
        });
        (blueprint, faults)
    }

    /// Makes the policies of `candidate` the active ones.
    pub fn activate(&mut self, candidate: Candidate) {
        if candidate.change.bucketing {
            self.review = Review::default();
        }
        candidate.replace(&mut self.active);
    }

    /// The plan that `candidate` gives for the job as it is now, under plan `version`.
    pub fn offer(
        &mut self,
        candidate: &mut Candidate,
        brief: Brief<'_>,
        version: Option<u64>,
    ) -> Result<Blueprint, String> {
        if self.control.frozen.load(Relaxed) {
            return Err(FROZEN.into());
        }
        if candidate.beside_version != version {
            candidate.refresh(&self.active, brief).map_err(|fault| Refusal::from(fault).to_string())?;
        }
        Ok(candidate.blueprint.clone())
    }

    /// Records that the active policies hold from `step`, under `id` if they were pending.
    pub fn record_applied(
        &mut self,
        id: Option<u64>,
        step: u64,
        (plan_version, plan): (u64, &Blueprint),
        fault: Option<FaultRecord>,
    ) {
        let entry = self.control.enter(id, self.active.selection(), Some(plan));
        let (step, plan_version) = (Some(step), Some(plan_version));
        self.unannounced.push(SwapRecord { state: SwapState::Applied, step, plan_version, fault, ..entry });
    }

    /// Calls off the swaps that still wait, which would otherwise undo a later one.
    pub fn supersede_pending(&mut self, step: u64) {
        while let Some((id, candidate)) = self.control.pop() {
            let (policy, error) = (candidate.change.names(), "set_policy was called while it waited".into());
            self.record_failed(id, &candidate, FaultRecord { step, rank: 0, policy, error });
        }
    }

    pub fn record_failed(&mut self, id: u64, candidate: &Candidate, fault: FaultRecord) {
        let entry = self.control.enter(Some(id), candidate.change.applied_to(&self.active.selection()), None);
        self.unannounced.push(SwapRecord { state: SwapState::Failed, fault: Some(fault), ..entry });
    }
}
