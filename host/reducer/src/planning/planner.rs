//! Every rank's part in planning. Its methods that take a channel are collective, and leave all ranks with one plan.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bucketline_collectives::{Call, Channel, Pending};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::blueprint::Blueprint;
use super::candidate::{Candidate, Change};
use super::control::{Control, Snapshot};
use super::knowledge::{Arrival, Knowledge};
use super::lead::Lead;
use super::running::{Brief, Policies, Selected, Selection};
use crate::custom::CustomGuest;
use crate::journal::Journal;
use crate::plan::Plan;
use crate::{Codec, Error, Event, FaultRecord, Library, Parameter, Refusal, Result, Steering};

/// What a rank says about swaps at a close.
#[derive(Default, Serialize, Deserialize)]
pub struct SwapNews {
    /// From rank 0, if a swap is waiting: the codec that it needs, if any.
    waiting: Option<Option<String>>,
    still_preparing: bool,
}

/// A codec that is being compiled in the background.
struct Preparing {
    key: String,
    name: String,
    codec: Pending<Result<Box<dyn Codec>, Refusal>>,
}

pub struct Planner {
    pub known: Knowledge,
    pub journal: Arc<Journal>,
    /// The guest of the plan's custom recipes.
    pub custom: Option<Arc<CustomGuest>>,
    library: Arc<dyn Library>,
    blueprint: Blueprint,
    version: Option<u64>,
    announced: Option<u64>,
    raised_under: Option<u64>,
    preparing: Option<Preparing>,
    lead: Option<Lead>,
}

impl Planner {
    /// It has no plan until [`Planner::set_policy`].
    pub fn new(channel: &mut Channel, parameters: Vec<Parameter>, library: Arc<dyn Library>) -> Result<Self> {
        // Rank 0's names and guesses hold for all, since the ranks' collectives are labelled with them.
        let is_lead = channel.rank() == 0;
        let known =
            Knowledge::new(from_rank_0(channel, is_lead.then_some(parameters))?, channel.size(), channel.hosts());
        let journal = Arc::new(Journal::new());
        let lead = is_lead.then(|| Lead {
            control: Arc::new(Control::new(Arc::clone(&library), Arc::clone(&journal), known.clone())),
            active: Policies::default(),
            unannounced: Vec::new(),
        });
        let blueprint = Blueprint::default();
        Ok(Self {
            known,
            journal,
            custom: None,
            library,
            blueprint,
            version: None,
            announced: None,
            raised_under: None,
            preparing: None,
            lead,
        })
    }

    pub fn version(&self) -> u64 {
        self.version.unwrap_or(0)
    }

    /// On rank 0.
    pub fn steering(&self) -> Option<Arc<dyn Steering>> {
        self.lead.as_ref().map(|lead| Arc::clone(&lead.control) as Arc<dyn Steering>)
    }

    pub fn note_step(&self, step: u64, frozen: bool) {
        if let Some(Lead { control, .. }) = &self.lead {
            control.next_step.store(step, Relaxed);
            control.frozen.store(frozen, Relaxed);
        }
    }

    /// The plan for steps to run under. It is empty until one has shown the order of the gradients.
    pub fn plan(&self) -> Plan {
        let Blueprint { groups, recipes, .. } = &self.blueprint;
        if self.known.is_provisional() { Plan::default() } else { Plan::new(groups, recipes, &self.known.parameters) }
    }

    /// Tells the monitor of a new plan and of the history's changes.
    pub fn announce(&mut self) {
        let (monitor, is_new) =
            (&self.journal.monitor, std::mem::replace(&mut self.announced, self.version) != self.version);
        if is_new {
            monitor.publish(Event::Plan(Arc::new(self.blueprint.record(self.version(), &self.known))));
        }
        if let Some(lead) = self.lead.as_mut().filter(|lead| is_new || !lead.unannounced.is_empty()) {
            let (known, blueprint) = (self.known.clone(), self.blueprint.clone());
            lead.control.set_snapshot(Snapshot {
                known,
                blueprint,
                active: lead.active.selection(),
                version: self.version,
            });
            lead.unannounced.drain(..).for_each(|entry| monitor.publish(Event::Swap(Arc::new(entry))));
        }
    }

    /// Switches to the policies that `choose` gives on rank 0, from `step` on. The inner error is the same on every
    /// rank, and means that nothing has changed.
    pub fn set_policy(
        &mut self,
        channel: &mut Channel,
        step: u64,
        choose: impl FnOnce() -> Result<Selection, String>,
    ) -> Result<Result<(), String>> {
        let try_out = |lead: &Lead| -> Result<Result<Candidate, String>> {
            let (control, chosen) = (Arc::clone(&lead.control), choose());
            let work = move || Ok(control.try_out(Change::to(chosen?)).map_err(|refusal| refusal.to_string())?.0);
            Ok(Pending::spawn(work)?.take()?)
        };
        let candidate = self.lead.as_ref().map(try_out).transpose()?;
        let outcome = self.commit(channel, step, None, candidate)?;
        if outcome.is_ok() {
            self.preparing = None;
            self.lead.iter_mut().for_each(|lead| lead.supersede_pending(step));
        }
        Ok(outcome.map_err(|fault| fault.error))
    }

    pub fn swap_news(&self) -> SwapNews {
        SwapNews {
            waiting: self.lead.as_ref().and_then(|lead| lead.control.peek()),
            still_preparing: self.preparing.as_ref().is_some_and(|preparing| !preparing.codec.is_done()),
        }
    }

    /// Whether [`Planner::advance_swap`] has anything to do, given every rank's news.
    pub fn swap_is_due(news: &[SwapNews]) -> bool {
        news[0].waiting.is_some() && !news.iter().any(|of_rank| of_rank.still_preparing)
    }

    /// Has the ranks prepare the waiting swap, or if they are prepared, makes it hold from `step` on.
    pub fn advance_swap(&mut self, channel: &mut Channel, step: u64, news: &[SwapNews]) -> Result<()> {
        if let Some(Some(key)) = &news[0].waiting
            && !self.has_codec(key)
            && self.preparing.is_none()
        {
            let selected =
                self.lead.as_ref().map(|lead| lead.control.next_reduction().filter(|next| next.key() == *key));
            if let Some(selected) = from_rank_0(channel, selected)? {
                self.preparing = Some(self.prepare(selected)?);
                return Ok(());
            }
        }
        let (id, candidate) = self.lead.as_ref().and_then(|lead| lead.control.pop()).unzip();
        if let Err(fault) = self.commit(channel, step, id, candidate.map(Ok))? {
            self.journal.fault(&fault, "the swap is called off");
        }
        self.preparing = None;
        Ok(())
    }

    /// Plans again in `step`, for what has been learnt. `arrivals` are this rank's from the last backward.
    pub fn replan(
        &mut self,
        channel: &mut Channel,
        step: u64,
        arrivals: &[Option<Arrival>],
        keep_buckets: bool,
    ) -> Result<()> {
        self.known.observe(&channel.gather_messages(Call::named("observing"), &arrivals.to_vec())?);
        self.redraft(channel, step, keep_buckets, None)
    }

    /// Records the fault of a guest that stays. The history gets only the first under each plan, as they may not stop.
    pub fn record_raised(&mut self, fault: &FaultRecord) {
        self.journal.fault(fault, "its fallback is to raise");
        let version = self.version();
        if let Some(lead) = self.lead.as_mut().filter(|_| self.raised_under.replace(version) != Some(version)) {
            lead.record_applied(None, fault.step + 1, (version, &self.blueprint), Some(fault.clone()));
        }
    }

    /// Takes the reduction policy out for `fault`, and goes on with its recipes' fallbacks.
    pub fn take_out(&mut self, channel: &mut Channel, fault: FaultRecord) -> Result<()> {
        self.lead.iter_mut().for_each(|lead| lead.active.reduction = None);
        self.redraft(channel, fault.step, true, Some(fault))
    }

    fn redraft(
        &mut self,
        channel: &mut Channel,
        step: u64,
        keep_buckets: bool,
        cause: Option<FaultRecord>,
    ) -> Result<()> {
        let brief = Brief { known: &self.known, before: &self.blueprint, journal: &self.journal, step };
        let (blueprint, faults) =
            from_rank_0(channel, self.lead.as_mut().map(|lead| lead.redraft(brief, keep_buckets)))?;
        let reduction = self.lead.as_ref().and_then(|lead| lead.active.selection().reduction);
        let codec = self.codec_for(channel, step, &blueprint, reduction)?;
        self.install(blueprint, codec.as_ref().ok().cloned().flatten());
        let version = self.version();
        for fault in cause.into_iter().chain(faults) {
            self.journal.fault(&fault, "it is taken out, and training goes on");
            self.lead
                .iter_mut()
                .for_each(|lead| lead.record_applied(None, step + 1, (version, &self.blueprint), Some(fault.clone())));
        }
        codec.map_or_else(|fault| self.take_out(channel, fault), |_| Ok(()))
    }

    /// The second phase of a swap. `candidate` is given on rank 0, with its `id` if it is in the history already.
    fn commit(
        &mut self,
        channel: &mut Channel,
        step: u64,
        id: Option<u64>,
        mut candidate: Option<Result<Candidate, String>>,
    ) -> Result<Result<(), FaultRecord>> {
        let brief = Brief { known: &self.known, before: &self.blueprint, journal: &self.journal, step };
        let mut reduction = None;
        let offer = self.lead.as_mut().zip(candidate.as_mut()).map(|(lead, candidate)| {
            let fault = |policy, error| FaultRecord { step, rank: 0, policy, error };
            let candidate = candidate.as_mut().map_err(|error| fault(String::new(), error.clone()))?;
            reduction = candidate.change.applied_to(&lead.active.selection()).reduction;
            lead.offer(candidate, brief, self.version).map_err(|error| fault(candidate.change.names(), error))
        });
        let outcome = match from_rank_0(channel, offer)? {
            Ok(blueprint) => {
                self.codec_for(channel, step, &blueprint, reduction)?.map(|codec| self.install(blueprint, codec))
            }
            Err(fault) => Err(fault),
        };
        let version = self.version();
        match (self.lead.as_mut(), candidate, &outcome, id) {
            (Some(lead), Some(Ok(candidate)), Ok(()), _) => {
                candidate.replace(&mut lead.active);
                lead.record_applied(id, step, (version, &self.blueprint), None);
            }
            (Some(lead), Some(Ok(candidate)), Err(fault), Some(id)) => {
                lead.record_failed(id, &candidate, fault.clone())
            }
            _ => {}
        }
        Ok(outcome)
    }

    fn install(&mut self, blueprint: Blueprint, custom: Option<Arc<CustomGuest>>) {
        (self.blueprint, self.custom) = (blueprint, custom);
        self.version = Some(self.version.map_or(0, |version| version + 1));
    }

    fn has_codec(&self, key: &str) -> bool {
        self.custom.is_some() && self.blueprint.codec.as_deref() == Some(key)
    }

    fn prepare(&self, selected: Selected) -> Result<Preparing> {
        let (library, key, name) = (Arc::clone(&self.library), selected.key(), selected.component.name.clone());
        Ok(Preparing {
            key,
            name,
            codec: Pending::spawn(move || library.codec(&selected.component, &selected.config()))?,
        })
    }

    /// The guest that `blueprint` needs: the one that runs already, with its state, or else a new one once every rank
    /// has it. `reduction` is given on rank 0.
    fn codec_for(
        &mut self,
        channel: &mut Channel,
        step: u64,
        blueprint: &Blueprint,
        reduction: Option<Selected>,
    ) -> Result<Result<Option<Arc<CustomGuest>>, FaultRecord>> {
        let Some(key) = &blueprint.codec else { return Ok(Ok(None)) };
        if self.has_codec(key) {
            return Ok(Ok(self.custom.clone()));
        }
        let Preparing { name, codec, .. } = match self.preparing.take_if(|preparing| preparing.key == *key) {
            Some(preparing) => preparing,
            None => self.prepare(from_rank_0(channel, reduction)?)?,
        };
        let codec = codec.take()?;
        let errors =
            channel.gather_messages(Call::named("preparing"), &codec.as_ref().err().map(Refusal::to_string))?;
        let failure = errors.into_iter().enumerate().find_map(|(rank, error)| Some((rank, error?)));
        Ok(match failure {
            Some((rank, error)) => {
                Err(FaultRecord { step, rank, policy: name, error: format!("on rank {rank}, {error}") })
            }
            None => Ok(codec.ok().map(|codec| Arc::new(CustomGuest::new(name, codec)))),
        })
    }
}

fn from_rank_0<T: Serialize + DeserializeOwned>(channel: &mut Channel, answer: Option<T>) -> Result<T> {
    let answers = channel.gather_messages(Call::named("planning"), &answer)?;
    answers.into_iter().flatten().next().ok_or_else(|| Error::Policy("rank 0 sent no plan".into()))
}
