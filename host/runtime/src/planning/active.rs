//! Rank 0's part in planning: it runs the policies and keeps their history.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bucketline_collectives::Pending;
use bucketline_core::plan::PlanSpec;
use bucketline_core::{Draft, FaultRecord, PlanRequest, Refusal, StepMachine, SwapRecord, SwapState, Waiting};
use bucketline_telemetry::{Event, Monitor};

use super::candidate::{Candidate, Change};
use super::control::{Control, FROZEN, Snapshot};
use super::review::Review;
use super::running::{Grouping, PlanInputs, Policies, Selected, Selection, Unusable};
use crate::Result;

pub struct ActivePolicies {
    pub control: Arc<Control>,
    pub active: Policies,
    pub review: Review,
    /// What the trainer has just chosen, or why it could not.
    pub chosen: Option<Result<Selection, String>>,
    /// The new policies whose plan the ranks are being offered, with their id if they are in the history already.
    offered: Option<(Option<u64>, Candidate)>,
    /// Changed entries of the history, which are announced after the plan that they speak of.
    unannounced: Vec<SwapRecord>,
    raised_under: Option<u64>,
}

impl ActivePolicies {
    pub fn new(control: Control) -> Self {
        let (active, review, chosen, offered, unannounced, raised_under) = Default::default();
        Self { control: Arc::new(control), active, review, chosen, offered, unannounced, raised_under }
    }

    /// What there is to do once `step` has ended. A swap goes before what the bucketing policy wants.
    pub fn waiting(&mut self, step: u64, machine: &StepMachine, monitor: &Monitor) -> Option<Waiting> {
        if let Some(codec) = self.control.peek() {
            return Some(Waiting::Swap(codec));
        }
        if self.control.frozen.load(Relaxed) || machine.known().is_provisional() {
            return None;
        }
        self.review.poll(step, machine.plan_version()?);
        let is_due = self.review.is_due(step, &self.active, monitor);
        if is_due { Some(Waiting::Review) } else { self.review.waiting_codec().map(Waiting::Revision) }
    }

    /// The reduction policy of that `key`, if it is offered, waiting or active.
    pub fn find_reduction(&self, key: &str) -> Option<Selected> {
        let offered = self.offered.as_ref().and_then(|(_, candidate)| candidate.change.selection.reduction.clone());
        let all = [offered, self.control.next_reduction(), self.active.selection().reduction];
        all.into_iter().flatten().find(|selected| selected.key() == key)
    }

    /// The plan that `request` asks for, for the job as it is now, under plan `version`.
    pub fn draft(&mut self, request: &PlanRequest, inputs: PlanInputs<'_>, version: Option<u64>) -> Result<Draft> {
        self.offered = None;
        Ok(match request {
            PlanRequest::Chosen => {
                let (control, chosen) =
                    (Arc::clone(&self.control), self.chosen.take().unwrap_or(Ok(Selection::default())));
                let try_out = move || control.try_out(Change::to(chosen?)).map_err(|refusal| refusal.to_string());
                match Pending::spawn(try_out)?.take()? {
                    Ok((candidate, _)) => self.offer(None, candidate, inputs, version),
                    Err(error) => {
                        Draft::Refused(FaultRecord { step: inputs.step, rank: 0, policy: String::new(), error })
                    }
                }
            }
            PlanRequest::Swap => self
                .control
                .pop()
                .map_or(Draft::Unchanged, |(id, candidate)| self.offer(Some(id), candidate, inputs, version)),
            PlanRequest::Revision => self.review.take_revision().map_or(Draft::Unchanged, |revision| {
                let spec = revision.spec.filter(|_| Some(revision.beside_version) == version);
                self.complete(inputs, revision.grouping, spec)
            }),
            PlanRequest::Replan { keep_buckets: true } => self.complete(inputs, Ok(inputs.kept_grouping()), None),
            PlanRequest::Replan { .. } => {
                self.complete(inputs, inputs.grouping(self.active.bucketing.as_ref(), None), None)
            }
            PlanRequest::WithoutReduction(_) => {
                self.active.reduction = None;
                self.complete(inputs, Ok(inputs.kept_grouping()), None)
            }
        })
    }

    /// The drafted plan holds from `step`. Unless it has new policies, the history hears only of those taken out.
    pub fn record_install(&mut self, step: u64, request: &PlanRequest, faults: &[FaultRecord], machine: &StepMachine) {
        if let Some((id, candidate)) = self.offered.take() {
            self.review.forget(candidate.change.bucketing);
            candidate.replace(&mut self.active);
            self.record_applied(id, step, machine, None);
        }
        // Swaps that still wait would undo the trainer's later one.
        while *request == PlanRequest::Chosen
            && let Some((id, candidate)) = self.control.pop()
        {
            let (policy, error) = (candidate.change.names(), "set_policy was called while it waited".into());
            self.record_failed(id, &candidate, FaultRecord { step, rank: 0, policy, error });
        }
        faults.iter().for_each(|fault| self.record_applied(None, step, machine, Some(fault.clone())));
    }

    pub fn record_call_off(&mut self, fault: &FaultRecord) {
        if let Some((Some(id), candidate)) = self.offered.take() {
            self.record_failed(id, &candidate, fault.clone());
        }
    }

    /// The history gets only the first such fault under each plan, as they may not stop.
    pub fn record_raised(&mut self, fault: &FaultRecord, machine: &StepMachine) {
        if std::mem::replace(&mut self.raised_under, machine.plan_version()) != machine.plan_version() {
            self.record_applied(None, fault.step + 1, machine, Some(fault.clone()));
        }
    }

    pub fn announce(&mut self, has_new_plan: bool, machine: &StepMachine, monitor: &Monitor) {
        if has_new_plan || !self.unannounced.is_empty() {
            let (known, spec, version) = (machine.known().clone(), machine.spec().clone(), machine.plan_version());
            self.control.set_snapshot(Snapshot { known, spec, active: self.active.selection(), version });
            self.unannounced.drain(..).for_each(|entry| monitor.publish(Event::Swap(Arc::new(entry))));
        }
    }

    fn offer(&mut self, id: Option<u64>, candidate: Candidate, inputs: PlanInputs<'_>, version: Option<u64>) -> Draft {
        let (_, candidate) = self.offered.insert((id, candidate));
        let usable = if self.control.frozen.load(Relaxed) {
            Err(FROZEN.into())
        } else if candidate.beside_version == version {
            Ok(())
        } else {
            candidate.refresh(&self.active, inputs).map_err(|fault| Refusal::from(fault).to_string())
        };
        match usable {
            Ok(()) => Draft::Plan(candidate.spec.clone(), Vec::new()),
            Err(error) => {
                Draft::Refused(FaultRecord { step: inputs.step, rank: 0, policy: candidate.change.names(), error })
            }
        }
    }

    /// Gives `grouping` its recipes, unless `drafted` has them. A policy that has failed is taken out.
    fn complete(
        &mut self,
        inputs: PlanInputs<'_>,
        grouping: Result<Grouping, Unusable>,
        drafted: Option<Result<PlanSpec, Unusable>>,
    ) -> Draft {
        let Policies { bucketing, reduction } = &mut self.active;
        let mut faults = Vec::new();
        let mut note =
            |Unusable { policy, error }| faults.push(FaultRecord { step: inputs.step, rank: 0, policy, error });
        let grouping = grouping.unwrap_or_else(|fault| {
            note(fault);
            *bucketing = None;
            inputs.fallback_grouping()
        });
        let drafted = drafted.unwrap_or_else(|| inputs.spec(&grouping, reduction.as_ref(), None));
        let spec = drafted.unwrap_or_else(|fault| {
            note(fault);
            *reduction = None;
            inputs.fallback_spec(&grouping)
        });
        Draft::Plan(spec, faults)
    }

    /// Records that the active policies hold from `step`, under `id` if they were pending.
    fn record_applied(&mut self, id: Option<u64>, step: u64, machine: &StepMachine, fault: Option<FaultRecord>) {
        let entry = self.control.enter(id, self.active.selection(), Some(machine.spec()));
        let (step, plan_version) = (Some(step), machine.plan_version());
        self.unannounced.push(SwapRecord { state: SwapState::Applied, step, plan_version, fault, ..entry });
    }

    fn record_failed(&mut self, id: u64, candidate: &Candidate, fault: FaultRecord) {
        let entry = self.control.enter(Some(id), candidate.change.applied_to(&self.active.selection()), None);
        self.unannounced.push(SwapRecord { state: SwapState::Failed, fault: Some(fault), ..entry });
    }
}
