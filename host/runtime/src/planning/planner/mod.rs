//! Every rank's part in planning. Its methods that take a channel are collective, and leave all ranks with one plan.

mod codecs;
mod errands;
mod redrafts;
mod reviews;
mod swaps;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bucketline_collectives::{Call, Channel};
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::codecs::Preparing;
pub use self::errands::PlanNews;
use super::blueprint::Blueprint;
use super::control::{Control, Snapshot};
use super::knowledge::Knowledge;
use super::lead::Lead;
use super::recent::Tally;
use super::review::Review;
use super::running::Policies;
use crate::custom::CustomGuest;
use crate::journal::Journal;
use crate::plan::Plan;
use crate::{Error, Event, Library, Parameter, Result, Steering};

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

    fn install(&mut self, blueprint: Blueprint, custom: Option<Arc<CustomGuest>>) {
        (self.blueprint, self.custom, self.tally) = (blueprint, custom, Tally::default());
        self.version = Some(self.version.map_or(0, |version| version + 1));
    }
}

fn from_rank_0<T: Serialize + DeserializeOwned>(channel: &mut Channel, answer: Option<T>) -> Result<T> {
    let answers = channel.gather_messages(Call::named("planning"), &answer)?;
    answers.into_iter().flatten().next().ok_or_else(|| Error::Policy("rank 0 sent no plan".into()))
}
