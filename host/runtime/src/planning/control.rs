//! Where other threads of rank 0 hand swaps to the training thread, and the history of those.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use bucketline_core::plan::{Observations, PlanSpec};
use bucketline_core::{
    Library, MAX_SWAPS_KEPT, PolicyChoice, Preview, Refusal, Steering, SwapRecord, SwapRequest, SwapState,
};
use bucketline_telemetry::Event;
use parking_lot::Mutex;

use super::candidate::{Candidate, Change};
use super::running::{PlanInputs, Selected, Selection};
use crate::policy_log::PolicyLog;

const MAX_PENDING: usize = 16;
pub const FROZEN: &str =
    "this model has a communication hook, which freezes its plan; remove the hook to swap policies";

/// The job as it is, for trying candidates against.
pub struct Snapshot {
    pub known: Observations,
    pub spec: PlanSpec,
    pub active: Selection,
    /// Of the plan; none before the first.
    pub version: Option<u64>,
}

struct State {
    snapshot: Arc<Snapshot>,
    pending: VecDeque<(u64, Candidate)>,
    /// Each entry as the change that would restore it.
    history: BTreeMap<u64, Change>,
}

pub struct Control {
    library: Arc<dyn Library>,
    log: Arc<PolicyLog>,
    pub next_step: AtomicU64,
    pub frozen: AtomicBool,
    state: Mutex<State>,
}

impl Control {
    pub fn new(library: Arc<dyn Library>, log: Arc<PolicyLog>, known: Observations) -> Self {
        let snapshot = Snapshot { known, spec: PlanSpec::default(), active: Selection::default(), version: None };
        let state =
            Mutex::new(State { snapshot: Arc::new(snapshot), pending: VecDeque::new(), history: BTreeMap::new() });
        Self { library, log, next_step: 0.into(), frozen: false.into(), state }
    }

    pub fn set_snapshot(&self, snapshot: Snapshot) {
        self.state.lock().snapshot = Arc::new(snapshot);
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        Arc::clone(&self.state.lock().snapshot)
    }

    pub fn try_out(&self, change: Change) -> Result<(Candidate, Arc<Snapshot>), Refusal> {
        if self.frozen.load(Relaxed) {
            return Err(Refusal::Conflict(FROZEN.into()));
        }
        let now = self.snapshot();
        let inputs =
            PlanInputs { known: &now.known, before: &now.spec, log: &self.log, step: self.next_step.load(Relaxed) };
        let mut candidate = Candidate::try_out(&*self.library, change, &now.active, inputs)?;
        candidate.beside_version = now.version;
        Ok((candidate, now))
    }

    /// If a swap is waiting, the codec that its plan needs.
    pub fn peek(&self) -> Option<Option<String>> {
        self.state.lock().pending.front().map(|(_, candidate)| candidate.spec.codec.clone())
    }

    /// The reduction policy that would hold after the waiting swap.
    pub fn next_reduction(&self) -> Option<Selected> {
        let state = self.state.lock();
        state.pending.front()?.1.change.applied_to(&state.snapshot.active).reduction
    }

    pub fn pop(&self) -> Option<(u64, Candidate)> {
        self.state.lock().pending.pop_front()
    }

    /// Writes `selection` into the history, under `id` or else a new one, and returns its entry as pending.
    /// `plan` is the first under it, once there is one.
    pub fn enter(&self, id: Option<u64>, selection: Selection, plan: Option<&PlanSpec>) -> SwapRecord {
        self.state.lock().enter(id, selection, plan)
    }

    fn resolve(&self, request: &SwapRequest) -> Result<Change, Refusal> {
        match (request.swap, &request.bucketing, &request.reduction) {
            (Some(id), None, None) => {
                let unknown =
                    || Refusal::Unknown(format!("the history has no swap {id}; the route `swaps` lists them"));
                self.state.lock().history.get(&id).cloned().ok_or_else(unknown)
            }
            (None, bucketing, reduction) if bucketing.is_some() || reduction.is_some() => {
                let find = |choice: &Option<PolicyChoice>| choice.as_ref().map(|choice| self.find(choice)).transpose();
                Ok(Change::to(Selection { bucketing: find(bucketing)?, reduction: find(reduction)? }))
            }
            _ => Err(Refusal::Invalid("give `bucketing`, `reduction` or both, or else only `swap`".into())),
        }
    }

    /// A policy that the trainer gave as a file is not in the library, but the history has it.
    fn find(&self, choice: &PolicyChoice) -> Result<Selected, Refusal> {
        let component = self.library.find(&choice.name, choice.sha256.as_deref()).or_else(|refusal| {
            let state = self.state.lock();
            let fits = |used: &&Selected| {
                used.component.name == choice.name
                    && choice.sha256.as_ref().is_none_or(|sum| *sum == used.component.sha256)
            };
            state.policies().find(fits).map(|used| used.component.clone()).ok_or(refusal)
        })?;
        Ok(Selected::new(component, &choice.config))
    }
}

impl State {
    /// Those of the history, latest first.
    fn policies(&self) -> impl Iterator<Item = &Selected> {
        self.history.values().rev().flat_map(|entry| [&entry.selection.bucketing, &entry.selection.reduction]).flatten()
    }

    fn enter(&mut self, id: Option<u64>, mut selection: Selection, plan: Option<&PlanSpec>) -> SwapRecord {
        // A file that is set again and again is kept once.
        for Selected { component, .. } in [&mut selection.bucketing, &mut selection.reduction].into_iter().flatten() {
            if let Some(known) = self.policies().find(|known| known.component.sha256 == component.sha256) {
                component.bytes = Arc::clone(&known.component.bytes);
            }
        }
        let id = id.unwrap_or_else(|| self.history.last_key_value().map_or(0, |(last, _)| last + 1));
        let [bucketing, reduction] =
            [&selection.bucketing, &selection.reduction].map(|role| role.as_ref().map(Selected::choice));
        let basis = plan.filter(|_| bucketing.is_none() || reduction.is_none()).cloned().map(Arc::new);
        self.history.insert(id, Change { selection, bucketing: true, reduction: true, basis });
        if self.history.len() > MAX_SWAPS_KEPT {
            self.history.pop_first();
        }
        SwapRecord { id, state: SwapState::Pending, step: None, plan_version: None, bucketing, reduction, fault: None }
    }
}

impl Steering for Control {
    fn preview(&self, request: &SwapRequest) -> Result<Preview, Refusal> {
        let (candidate, now) = self.try_out(self.resolve(request)?)?;
        let plan = candidate.spec.record(now.version.map_or(0, |version| version + 1), &now.known);
        Ok(Preview { plan, losses: candidate.spec.expected_losses(&now.known) })
    }

    fn propose(&self, request: &SwapRequest) -> Result<Arc<SwapRecord>, Refusal> {
        let (candidate, now) = self.try_out(self.resolve(request)?)?;
        let mut state = self.state.lock();
        if state.pending.len() >= MAX_PENDING {
            return Err(Refusal::Busy(format!(
                "{MAX_PENDING} swaps are waiting already, and a step takes one; try again later"
            )));
        }
        let before = state.pending.iter().fold(now.active.clone(), |active, (_, next)| next.change.applied_to(&active));
        let record = Arc::new(state.enter(None, candidate.change.applied_to(&before), None));
        // Under the lock, so that the training thread cannot publish its later state first.
        self.log.monitor.publish(Event::Swap(Arc::clone(&record)));
        state.pending.push_back((record.id, candidate));
        Ok(record)
    }
}
