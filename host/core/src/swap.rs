//! The state machine that takes all ranks from one plan to the next.
//!
//! Rank 0 alone runs the policies, and sends what they answer as data. A plan with custom recipes also needs its guest,
//! the *codec*, on every rank. For a plan that can wait, the ranks compile that in the background while they train on.

use serde::{Deserialize, Serialize};

use crate::plan::{Arrival, ArrivalTotals, Observations, Plan, PlanSpec};
use crate::{Error, FaultRecord, Result};

/// What rank 0 has for all ranks to do after a step. A new plan comes with the key of the codec that it needs, if any.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Waiting {
    /// A swap was asked for over HTTP.
    Swap(Option<String>),
    /// The bucketing policy is to be asked again, and needs the ranks' arrivals.
    Review,
    /// It has answered with other buckets.
    Revision(Option<String>),
}

/// What a rank says about swaps at a close.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SwapStatus {
    /// Only rank 0 knows.
    pub waiting: Option<Waiting>,
    /// Whether it is still compiling a codec.
    pub is_compiling: bool,
}

/// Which plan rank 0 is asked for.
#[derive(Clone, Debug, PartialEq)]
pub enum PlanRequest {
    /// That of the policies which the trainer has just chosen.
    Chosen,
    /// That of the first waiting swap.
    Swap,
    /// The one that a review came to.
    Revision,
    /// One from the active policies, for what a step has shown.
    #[allow(missing_docs)]
    Replan { keep_buckets: bool },
    /// The same buckets with their recipes' fallbacks, after this fault of the reduction policy.
    WithoutReduction(FaultRecord),
}

impl PlanRequest {
    /// Whether somebody asked for new policies. If those fail, the job stays as it is.
    pub fn is_new_choice(&self) -> bool {
        matches!(self, Self::Chosen | Self::Swap)
    }
}

/// Rank 0's answer.
#[derive(Clone, Serialize, Deserialize)]
pub enum Draft {
    /// A plan, and the faults of the policies that were taken out for it.
    Plan(PlanSpec, Vec<FaultRecord>),
    /// The plan stays.
    Unchanged,
    /// The new policies gave no usable plan.
    Refused(FaultRecord),
}

/// The codec of a new plan.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CodecChange {
    /// It has none.
    Drop,
    /// The one that runs already, with its state.
    Keep,
    /// The one that has just been compiled.
    Replace,
}

/// What a rank does next for a swap. `step` is the one that the history and the policies are told.
#[derive(Debug)]
#[allow(missing_docs)]
pub enum SwapAction {
    /// Gather the ranks' arrivals, for [`SwapEvent::Observed`].
    Observe(Vec<Option<Arrival>>),
    /// Gather the ranks' totals, with which rank 0 asks the bucketing policy in the background.
    Review { step: u64, totals: ArrivalTotals },
    /// Send the component of this key from rank 0 and start to compile it, for [`SwapEvent::CodecSent`].
    SendCodec(String),
    /// Ask rank 0, for [`SwapEvent::Drafted`].
    Draft { step: u64, request: PlanRequest },
    /// Wait for the codec and gather the ranks' errors, for [`SwapEvent::Compiled`].
    AwaitCodec { step: u64 },
    /// The new plan holds from the next step. Record that, and the `faults` of the policies that were taken out.
    Install { step: u64, request: PlanRequest, codec: CodecChange, faults: Vec<FaultRecord> },
    /// Record that the waiting swap has failed.
    CallOff(FaultRecord),
}

/// The outcome of a [`SwapAction`].
pub enum SwapEvent {
    /// Each rank's arrivals.
    Observed(Vec<Vec<Option<Arrival>>>),
    /// Whether rank 0 still had the component.
    CodecSent(bool),
    /// Rank 0's answer.
    Drafted(Draft),
    /// The first rank's failure, if there is one.
    Compiled(Option<FaultRecord>),
    /// The action has no other outcome.
    Done,
}

struct Proposal {
    request: PlanRequest,
    spec: PlanSpec,
    faults: Vec<FaultRecord>,
}

#[derive(Default)]
enum Phase {
    #[default]
    Idle,
    /// The request follows the action that is under way.
    Before(PlanRequest),
    /// The plan waits for a later close, unless its codec cannot be sent.
    SendingEarly(PlanRequest, String),
    Drafting(PlanRequest),
    Sending(Proposal),
    Compiling(Proposal),
}

/// It has no plan until policies have been chosen.
pub(crate) struct SwapMachine {
    pub known: Observations,
    pub spec: PlanSpec,
    pub version: Option<u64>,
    /// This rank's since the last plan or review.
    pub totals: ArrivalTotals,
    /// The keys of the codec that runs, and of the one that is being compiled or waits to run.
    running: Option<String>,
    prepared: Option<String>,
    /// The first step under the new plan.
    next_step: u64,
    phase: Phase,
}

impl SwapMachine {
    pub fn new(known: Observations) -> Self {
        let (spec, totals, phase) = Default::default();
        Self { known, spec, version: None, totals, running: None, prepared: None, next_step: 0, phase }
    }

    /// The plan for steps to run under. It is empty until one has shown the order of the gradients.
    pub fn plan(&self) -> Plan {
        let PlanSpec { groups, recipes, .. } = &self.spec;
        if self.known.is_provisional() { Plan::default() } else { Plan::new(groups, recipes, &self.known.parameters) }
    }

    pub fn request(&mut self, next_step: u64, request: PlanRequest) -> SwapAction {
        (self.next_step, self.phase) = (next_step, Phase::Drafting(request.clone()));
        SwapAction::Draft { step: self.step_of(&request), request }
    }

    /// `arrivals` are this rank's from the last backward.
    pub fn replan(&mut self, next_step: u64, arrivals: Vec<Option<Arrival>>, keep_buckets: bool) -> SwapAction {
        (self.next_step, self.phase) = (next_step, Phase::Before(PlanRequest::Replan { keep_buckets }));
        SwapAction::Observe(arrivals)
    }

    pub fn take_up(&mut self, next_step: u64, waiting: Waiting) -> SwapAction {
        let (request, codec) = match waiting {
            Waiting::Swap(codec) => (PlanRequest::Swap, codec),
            Waiting::Revision(codec) => (PlanRequest::Revision, codec),
            Waiting::Review => {
                self.phase = Phase::Idle;
                return SwapAction::Review { step: next_step, totals: std::mem::take(&mut self.totals) };
            }
        };
        match codec.filter(|key| ![&self.running, &self.prepared].into_iter().flatten().any(|have| have == key)) {
            Some(key) => {
                (self.next_step, self.phase) = (next_step, Phase::SendingEarly(request, key.clone()));
                SwapAction::SendCodec(key)
            }
            None => self.request(next_step, request),
        }
    }

    /// The next action, until there is none.
    pub fn handle(&mut self, event: SwapEvent) -> Result<Option<SwapAction>> {
        Ok(match (std::mem::take(&mut self.phase), event) {
            (Phase::Before(request), event) => {
                if let SwapEvent::Observed(arrivals) = event {
                    self.known.observe(&arrivals);
                }
                Some(self.request(self.next_step, request))
            }
            (Phase::SendingEarly(_, key), SwapEvent::CodecSent(true)) => {
                self.prepared = Some(key);
                None
            }
            (Phase::SendingEarly(request, _), _) => Some(self.request(self.next_step, request)),
            (Phase::Drafting(request), SwapEvent::Drafted(Draft::Plan(spec, faults))) => {
                Some(self.get_codec(Proposal { request, spec, faults }))
            }
            (Phase::Drafting(request), SwapEvent::Drafted(Draft::Refused(fault))) => {
                Some(self.refuse(&request, fault)?)
            }
            (Phase::Sending(proposal), _) => Some(self.await_codec(proposal)),
            (Phase::Compiling(proposal), SwapEvent::Compiled(None)) => {
                Some(self.install(proposal, CodecChange::Replace))
            }
            (Phase::Compiling(Proposal { request, .. }), SwapEvent::Compiled(Some(fault)))
                if request.is_new_choice() =>
            {
                Some(self.refuse(&request, fault)?)
            }
            // The old plan no longer fits the model, so the new buckets hold and their policy goes.
            (Phase::Compiling(proposal), SwapEvent::Compiled(Some(fault))) => {
                self.phase = Phase::Before(PlanRequest::WithoutReduction(fault));
                Some(self.install(proposal, CodecChange::Drop))
            }
            _ => None,
        })
    }

    /// The active policies are asked in the step that has just ended.
    fn step_of(&self, request: &PlanRequest) -> u64 {
        self.next_step.saturating_sub(u64::from(!request.is_new_choice()))
    }

    fn get_codec(&mut self, proposal: Proposal) -> SwapAction {
        match proposal.spec.codec.clone() {
            None => self.install(proposal, CodecChange::Drop),
            key if key == self.running => self.install(proposal, CodecChange::Keep),
            key if key == self.prepared => self.await_codec(proposal),
            Some(key) => {
                self.phase = Phase::Sending(proposal);
                SwapAction::SendCodec(key)
            }
        }
    }

    fn await_codec(&mut self, proposal: Proposal) -> SwapAction {
        let step = self.step_of(&proposal.request);
        (self.prepared, self.phase) = (None, Phase::Compiling(proposal));
        SwapAction::AwaitCodec { step }
    }

    fn install(&mut self, Proposal { request, spec, mut faults }: Proposal, codec: CodecChange) -> SwapAction {
        self.running = spec.codec.clone().filter(|_| codec != CodecChange::Drop);
        self.prepared.take_if(|_| request.is_new_choice());
        (self.spec, self.totals) = (spec, ArrivalTotals::default());
        self.version = Some(self.version.map_or(0, |version| version + 1));
        if let PlanRequest::WithoutReduction(cause) = &request {
            faults.insert(0, cause.clone());
        }
        SwapAction::Install { step: self.next_step, request, codec, faults }
    }

    fn refuse(&mut self, request: &PlanRequest, fault: FaultRecord) -> Result<SwapAction> {
        if *request == PlanRequest::Chosen {
            return Err(Error::PolicyRefused(fault));
        }
        self.prepared = None;
        Ok(SwapAction::CallOff(fault))
    }
}
