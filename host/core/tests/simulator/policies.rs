//! Rank 0's policies, which answer at random and sometimes fail.

use std::collections::{HashMap, VecDeque};

use bucketline_core::plan::{Groups, PlanSpec, validate};
use bucketline_core::{DType, Draft, Fallback, FaultRecord, Layout, PlanRequest, Recipe, StepMachine, Waiting};

use crate::random::Random;

#[derive(Default)]
pub struct Policies {
    /// The key of the active reduction policy's codec, if it is a custom one.
    codec: Option<String>,
    /// Those of the waiting swaps.
    swaps: VecDeque<Option<String>>,
    offered: Option<String>,
    has_revision: bool,
}

pub fn fault(rank: usize) -> FaultRecord {
    FaultRecord { step: 0, rank, policy: "random".into(), error: "it was told to fail".into() }
}

fn any_codec(random: &mut Random) -> Option<String> {
    random.one_in(2).then(|| random.below(3).to_string())
}

impl Policies {
    pub fn propose(&mut self, random: &mut Random) {
        self.swaps.push_back(any_codec(random));
    }

    pub fn waiting(&mut self, machine: &StepMachine, is_hooked: bool, random: &mut Random) -> Option<Waiting> {
        if let Some(codec) = self.swaps.front() {
            Some(Waiting::Swap(codec.clone()))
        } else if is_hooked || machine.known().is_provisional() {
            None
        } else if self.has_revision {
            Some(Waiting::Revision(self.codec.clone()))
        } else {
            self.has_revision = random.one_in(6);
            self.has_revision.then_some(Waiting::Review)
        }
    }

    pub fn draft(
        &mut self,
        request: &PlanRequest,
        machine: &StepMachine,
        is_hooked: bool,
        random: &mut Random,
    ) -> Draft {
        let kept = machine.spec().extended_groups(machine.known());
        self.offered = match request {
            PlanRequest::Chosen => any_codec(random),
            PlanRequest::Swap => self.swaps.pop_front().flatten(),
            PlanRequest::WithoutReduction(_) => None,
            PlanRequest::Revision | PlanRequest::Replan { .. } => self.codec.clone(),
        };
        self.has_revision &= *request != PlanRequest::Revision;
        // The first plan is never refused, or there would be no job.
        if machine.plan_version().is_none() {
            self.offered = None;
        } else if request.is_new_choice() && (is_hooked || random.one_in(5)) {
            return Draft::Refused(fault(0));
        }
        let spec = match request {
            PlanRequest::WithoutReduction(_) => machine.spec().with_fallback_recipes("kept", &kept),
            PlanRequest::Replan { keep_buckets: true } => self.with_recipes(kept, machine, random),
            _ => self.with_recipes(any_groups(machine, random), machine, random),
        };
        Draft::Plan(PlanSpec { is_tuned: *request == PlanRequest::Revision, ..spec }, Vec::new())
    }

    pub fn install(&mut self) {
        self.codec = self.offered.take();
    }

    fn with_recipes(&self, groups: Groups, machine: &StepMachine, random: &mut Random) -> PlanSpec {
        let fallback = random.pick(&[Fallback::Mean, Fallback::Mean, Fallback::Sum, Fallback::Raise]);
        let recipe = |group: &Vec<usize>| match machine.known().parameters[group[0]].layout {
            Layout::Dense if self.offered.is_some() && !random.one_in(4) => {
                Recipe { custom: Some(fallback), ..Recipe::default() }
            }
            Layout::Dense if random.one_in(4) => Recipe { wire: Some(DType::F16), ..Recipe::default() },
            _ => Recipe::default(),
        };
        let recipes =
            validate::recipes(groups.iter().map(recipe).collect(), &groups, &machine.known().parameters).unwrap();
        let codec = self.offered.clone().filter(|_| recipes.iter().any(|recipe| recipe.custom.is_some()));
        PlanSpec { groups, recipes, codec, ..PlanSpec::default() }
    }
}

fn any_groups(machine: &StepMachine, random: &mut Random) -> Groups {
    let (offered, parameters) = (machine.known().offered(), &machine.known().parameters);
    let (mut groups, mut open) = (Groups::new(), HashMap::new());
    for (position, &at) in offered.iter().enumerate() {
        let kind = (parameters[at].device, parameters[at].dtype, parameters[at].layout);
        if !open.contains_key(&kind) || random.one_in(2) {
            open.insert(kind, groups.len());
            groups.push(Vec::new());
        }
        groups[open[&kind]].push(position);
    }
    if random.one_in(4) {
        random.shuffle(&mut groups);
    }
    validate::groups(groups, &offered, parameters).unwrap()
}
