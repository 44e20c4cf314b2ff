//! Carries out the actions of the swap's machine.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bucketline_collectives::{self as collectives, ChannelQueue, Pending};
use bucketline_core::plan::{Observations, Reports};
use bucketline_core::{
    Codec, CodecChange, FaultRecord, Library, PlanRequest, Refusal, Steering, StepMachine, SwapAction, SwapEvent,
    SwapStatus,
};
use bucketline_telemetry::Event;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::active::ActivePolicies;
use super::control::Control;
use super::running::{PlanInputs, Selected, Selection};
use crate::Result;
use crate::context::Context;
use crate::custom::{CustomStep, Guest, RankPolicy};
use crate::exchange::gather;
use crate::policy_log::PolicyLog;
use crate::state::StateStore;

/// A codec that is being compiled in the background.
struct Compiling {
    name: String,
    codec: Pending<Result<Box<dyn Codec>, Refusal>>,
}

pub struct Planner {
    pub log: Arc<PolicyLog>,
    library: Arc<dyn Library>,
    /// What the plan's custom recipes run.
    pub policy: Arc<RankPolicy>,
    /// The step from which that policy has held.
    first_step: u64,
    state: StateStore,
    /// Whether the state has been fitted to that.
    is_fitted: bool,
    /// Since the reduction policy last had them.
    reports: Reports,
    compiling: Option<Compiling>,
    compiled: Option<Guest>,
    announced: Option<u64>,
    /// On rank 0.
    policies: Option<ActivePolicies>,
}

/// The `answer` that rank 0 alone has.
pub fn from_rank_0<T: Serialize + DeserializeOwned>(queue: &ChannelQueue, answer: Option<T>) -> Result<T> {
    let first = queue.run(|channel| gather(channel, "planning", &answer))?.into_iter().flatten().next();
    Ok(first.ok_or_else(|| collectives::Error::Internal("rank 0 sent no plan".into()))?)
}

impl Planner {
    pub fn new(rank: usize, known: &Observations, library: Arc<dyn Library>) -> Self {
        let log = Arc::new(PolicyLog::new());
        let control = || Control::new(Arc::clone(&library), Arc::clone(&log), known.clone());
        let policies = (rank == 0).then(|| ActivePolicies::new(control()));
        let (policy, state, reports) = Default::default();
        Self {
            log,
            library,
            policy,
            first_step: 0,
            state,
            is_fitted: true,
            reports,
            compiling: None,
            compiled: None,
            announced: None,
            policies,
        }
    }

    pub fn steering(&self) -> Option<Arc<dyn Steering>> {
        self.policies.as_ref().map(|policies| Arc::clone(&policies.control) as Arc<dyn Steering>)
    }

    pub fn reduction_policy(&self) -> Option<Selected> {
        self.policies.as_ref()?.active.selection().reduction
    }

    pub fn note_step(&self, step: u64, frozen: bool) {
        if let Some(ActivePolicies { control, .. }) = &self.policies {
            control.next_step.store(step, Relaxed);
            control.frozen.store(frozen, Relaxed);
        }
    }

    /// Keeps the trainer's choice on rank 0, for the draft that follows.
    pub fn choose(&mut self, choose: impl FnOnce() -> Result<Selection, String>) {
        if let Some(policies) = &mut self.policies {
            policies.chosen = Some(choose());
        }
    }

    /// For the close of `step`.
    pub fn status(&mut self, step: u64, machine: &StepMachine) -> SwapStatus {
        SwapStatus {
            waiting: self.policies.as_mut().and_then(|policies| policies.waiting(step, machine, &self.log.monitor)),
            is_compiling: self.compiling.as_ref().is_some_and(|compiling| !compiling.codec.is_done()),
        }
    }

    /// Gives `context` the custom reductions of the latest plan.
    pub fn give_policy(&self, context: &mut Context) {
        let Context { step, options, custom, .. } = context;
        let begin = || Arc::new(CustomStep::new(&self.policy, *step, *options, &self.state, custom.as_deref()));
        *custom = self.policy.is_custom.then(begin);
    }

    /// The policy's state, between steps.
    pub fn state(&mut self) -> &mut StateStore {
        if !std::mem::replace(&mut self.is_fitted, true) {
            self.state.fit(&self.policy.slots);
        }
        &mut self.state
    }

    /// The step of `context` has ended well.
    pub fn commit(&mut self, context: &Context) {
        context.custom.iter().for_each(|custom| custom.commit(&mut self.state, &mut self.reports));
    }

    pub fn carry_out(&mut self, action: SwapAction, queue: &ChannelQueue, machine: &StepMachine) -> Result<SwapEvent> {
        match action {
            SwapAction::Observe(arrivals) => {
                self.policies.iter_mut().try_for_each(|policies| policies.review.call_off())?;
                return Ok(SwapEvent::Observed(queue.run(|channel| gather(channel, "observing", &arrivals))?));
            }
            SwapAction::Review { step, totals } => {
                let totals = queue.run(|channel| gather(channel, "reviewing", &totals))?;
                if let Some(ActivePolicies { control, active, review, .. }) = &mut self.policies {
                    review.start(step, control.snapshot(), active, &self.log, totals, &mut self.reports)?;
                }
            }
            SwapAction::SendCodec(key) => {
                let selected =
                    from_rank_0(queue, self.policies.as_ref().map(|policies| policies.find_reduction(&key)))?;
                self.compiling = selected.map(|selected| self.compile(selected)).transpose()?;
                return Ok(SwapEvent::CodecSent(self.compiling.is_some()));
            }
            SwapAction::Draft { step, request } => {
                let inputs = PlanInputs { known: machine.known(), before: machine.spec(), log: &self.log, step };
                let draft =
                    self.policies.as_mut().map(|policies| policies.draft(&request, inputs, machine.plan_version()));
                return Ok(SwapEvent::Drafted(from_rank_0(queue, draft.transpose()?)?));
            }
            SwapAction::AwaitCodec { step } => return self.await_codec(step, queue).map(SwapEvent::Compiled),
            SwapAction::Install { step, request, codec, faults } => {
                let guest = match codec {
                    CodecChange::Drop => None,
                    CodecChange::Keep => self.policy.guest.clone(),
                    CodecChange::Replace => self.compiled.take(),
                };
                // The residual that a policy has made may be what it failed of. One that it was only handed is sound.
                if matches!(&request, PlanRequest::WithoutReduction(fault) if fault.step > self.first_step) {
                    self.state.drop_residuals();
                }
                if codec == CodecChange::Replace || machine.spec().reduction_key != self.policy.key {
                    self.first_step = step;
                    self.state.keep_only_residuals();
                    self.reports = Reports::default();
                }
                (self.policy, self.is_fitted) =
                    (RankPolicy::new(machine.spec(), machine.known(), guest)?.into(), false);
                self.compiling.take_if(|_| request.is_new_choice());
                faults.iter().for_each(|fault| self.log.fault(fault, "it is taken out, and training goes on"));
                self.policies.iter_mut().for_each(|policies| policies.record_install(step, &request, &faults, machine));
            }
            SwapAction::CallOff(fault) => {
                self.compiling = None;
                self.log.fault(&fault, "the swap is called off");
                self.policies.iter_mut().for_each(|policies| policies.record_call_off(&fault));
            }
        }
        Ok(SwapEvent::Done)
    }

    /// Records the fault of a guest that stays.
    pub fn record_raised(&mut self, fault: &FaultRecord, machine: &StepMachine) {
        self.log.fault(fault, "its fallback is to raise");
        self.policies.iter_mut().for_each(|policies| policies.record_raised(fault, machine));
    }

    /// Tells the monitor of a new plan and of the history's changes.
    pub fn announce(&mut self, machine: &StepMachine) {
        let (monitor, version) = (&self.log.monitor, machine.plan_version());
        let is_new = std::mem::replace(&mut self.announced, version) != version;
        if is_new {
            monitor.publish(Event::Plan(Arc::new(machine.spec().record(version.unwrap_or(0), machine.known()))));
        }
        self.policies.iter_mut().for_each(|policies| policies.announce(is_new, machine, monitor));
    }

    fn compile(&self, selected: Selected) -> Result<Compiling> {
        let (library, name) = (Arc::clone(&self.library), selected.component.name.clone());
        Ok(Compiling { name, codec: Pending::spawn(move || library.codec(&selected.component, &selected.config()))? })
    }

    fn await_codec(&mut self, step: u64, queue: &ChannelQueue) -> Result<Option<FaultRecord>> {
        let not_sent = || collectives::Error::Internal("rank 0 sent no codec".into());
        let Compiling { name, codec } = self.compiling.take().ok_or_else(not_sent)?;
        let codec = codec.take()?;
        let errors =
            queue.run(|channel| gather(channel, "preparing", &codec.as_ref().err().map(Refusal::to_string)))?;
        let failure = errors.into_iter().enumerate().find_map(|(rank, error)| Some((rank, error?)));
        self.compiled = codec.ok().filter(|_| failure.is_none()).map(|codec| Arc::new(Mutex::new(codec)));
        Ok(failure.map(|(rank, error)| FaultRecord {
            step,
            rank,
            policy: name,
            error: format!("on rank {rank}, {error}"),
        }))
    }
}
