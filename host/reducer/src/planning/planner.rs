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
use super::lead::{Lead, Redrafted};
use super::recent::Tally;
use super::review::Review;
use super::running::{Brief, Policies, Selected, Selection};
use crate::custom::CustomGuest;
use crate::journal::Journal;
use crate::plan::Plan;
use crate::{Codec, Error, Event, FaultRecord, Library, Parameter, Refusal, Result, Steering};

/// What rank 0 has for all ranks to do after a step. A new plan comes with the codec that it needs, if any.
#[derive(Serialize, Deserialize)]
enum Errand {
    Swap(Option<String>),
    /// The bucketing policy is to be asked again, and needs their tallies.
    Review,
    /// It has answered with other buckets.
    Revision(Option<String>),
}

/// What a rank says about swaps at a close.
#[derive(Default, Serialize, Deserialize)]
pub struct SwapNews {
    waiting: Option<Errand>,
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
    /// This rank's arrivals since the last plan or review.
    pub tally: Tally,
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
            review: Review::default(),
            unannounced: Vec::new(),
        });
        let blueprint = Blueprint::default();
        Ok(Self {
            known,
            journal,
            custom: None,
            tally: Tally::default(),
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

    /// Whether the buckets came of timings.
    pub fn is_tuned(&self) -> bool {
        self.blueprint.is_tuned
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

    /// For the close of `step`. A swap goes before what the bucketing policy wants.
    pub fn swap_news(&mut self, step: u64) -> SwapNews {
        let version = self.version();
        let of_review = |Lead { control, active, review, .. }: &mut Lead| {
            if control.frozen.load(Relaxed) || self.known.is_provisional() {
                return None;
            }
            review.poll((step, version));
            let is_due = review.is_due(step, active.bucketing.as_ref()?, &self.journal.monitor);
            if is_due { Some(Errand::Review) } else { review.waiting_codec().map(Errand::Revision) }
        };
        SwapNews {
            waiting: self
                .lead
                .as_mut()
                .and_then(|lead| lead.control.peek().map(Errand::Swap).or_else(|| of_review(lead))),
            still_preparing: self.preparing.as_ref().is_some_and(|preparing| !preparing.codec.is_done()),
        }
    }

    /// Whether [`Planner::advance_swap`] has anything to do, given every rank's news.
    pub fn swap_is_due(news: &[SwapNews]) -> bool {
        news[0].waiting.is_some() && !news.iter().any(|of_rank| of_rank.still_preparing)
    }

    /// Starts a review, or has the ranks prepare the waiting plan, or if they are prepared, makes that hold from
    /// `step` on.
    pub fn advance_swap(&mut self, channel: &mut Channel, step: u64, news: &[SwapNews]) -> Result<()> {
        match &news[0].waiting {
            None => Ok(()),
            Some(Errand::Review) => {
                let tallies = channel.gather_messages(Call::named("reviewing"), &std::mem::take(&mut self.tally))?;
                let Some(Lead { control, active, review, .. }) = &mut self.lead else { return Ok(()) };
                review.start(step, control.snapshot(), active, &self.journal, tallies)
            }
            Some(Errand::Revision(codec)) => {
                if !self.begin_preparing(channel, codec.as_deref(), |lead| lead.active.selection().reduction)? {
                    let (step, version) = (step - 1, self.version());
                    let brief = Brief { known: &self.known, before: &self.blueprint, journal: &self.journal, step };
                    if let Some(revised) =
                        from_rank_0(channel, self.lead.as_mut().map(|lead| lead.revise(brief, version)))?
                    {
                        self.switch_to(channel, step, revised, None)?;
                    }
                }
                Ok(())
            }
            Some(Errand::Swap(codec)) => {
                if !self.begin_preparing(channel, codec.as_deref(), |lead| lead.control.next_reduction())? {
                    let (id, candidate) = self.lead.as_ref().and_then(|lead| lead.control.pop()).unzip();
                    if let Err(fault) = self.commit(channel, step, id, candidate.map(Ok))? {
                        self.journal.fault(&fault, "the swap is called off");
                    }
                    self.preparing = None;
                }
                Ok(())
            }
        }
    }

    /// Starts to compile the codec of that `key` unless it is at hand, and says whether it did.
    fn begin_preparing(
        &mut self,
        channel: &mut Channel,
        key: Option<&str>,
        reduction: impl FnOnce(&Lead) -> Option<Selected>,
    ) -> Result<bool> {
        let is_at_hand = |key: &str| self.has_codec(key) || self.preparing.as_ref().is_some_and(|it| it.key == key);
        let Some(key) = key.filter(|key| !is_at_hand(key)) else { return Ok(false) };
        let selected = self.lead.as_ref().map(|lead| reduction(lead).filter(|next| next.key() == key));
        let Some(selected) = from_rank_0(channel, selected)? else { return Ok(false) };
        self.preparing = Some(self.prepare(selected)?);
        Ok(true)
    }

    /// Plans again in `step`, for what has been learnt. `arrivals` are this rank's from the last backward.
    pub fn replan(
        &mut self,
        channel: &mut Channel,
        step: u64,
        arrivals: &[Option<Arrival>],
        keep_buckets: bool,
    ) -> Result<()> {
        self.lead.iter_mut().try_for_each(|lead| lead.review.call_off())?;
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
        let redrafted = from_rank_0(channel, self.lead.as_mut().map(|lead| lead.redraft(brief, keep_buckets)))?;
        self.switch_to(channel, step, redrafted, cause)
    }

    /// Makes a plan of the active policies hold after `step`. The history hears of it only if one was taken out.
    fn switch_to(
        &mut self,
        channel: &mut Channel,
        step: u64,
        (blueprint, faults): Redrafted,
        cause: Option<FaultRecord>,
    ) -> Result<()> {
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
                lead.activate(candidate);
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
        (self.blueprint, self.custom, self.tally) = (blueprint, custom, Tally::default());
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
