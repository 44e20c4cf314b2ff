//! Policies that have been chosen and started, and how they are asked for a plan.

use std::sync::Arc;

use bucketline_core::plan::{FALLBACK, Groups, Observations, PlanSpec, Recent, validate};
use bucketline_core::{Bucketing, Component, Guest, Library, PolicyChoice, PolicyError, Reducing, Refusal};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::policy_log::PolicyLog;

/// A component with its config.
#[derive(Clone, Serialize, Deserialize)]
pub struct Selected {
    /// The component.
    pub component: Component,
    /// As text, since the format of messages between ranks cannot carry a JSON value.
    config: String,
}

impl Selected {
    /// `config` is a JSON object; null means an empty one.
    pub fn new(component: Component, config: &Value) -> Self {
        Self { component, config: if config.is_null() { "{}".into() } else { config.to_string() } }
    }

    pub(crate) fn config(&self) -> Value {
        serde_json::from_str(&self.config).unwrap_or_default()
    }

    /// Equal for the same component under the same config.
    pub fn key(&self) -> String {
        format!("{} {} {}", self.component.name, self.component.sha256, self.config)
    }

    pub(crate) fn choice(&self) -> PolicyChoice {
        let Component { name, sha256, .. } = &self.component;
        PolicyChoice { name: name.clone(), sha256: Some(sha256.clone()), config: self.config() }
    }
}

/// A policy for either role, or both.
#[derive(Clone, Default)]
pub struct Selection {
    /// The bucketing policy.
    pub bucketing: Option<Selected>,
    /// The reduction policy.
    pub reduction: Option<Selected>,
}

/// A clone is the same instance, for another thread to ask.
pub struct Running<G: ?Sized> {
    pub selected: Selected,
    guest: Arc<Mutex<Box<G>>>,
}

impl<G: ?Sized> Running<G> {
    fn new(selected: Selected, guest: Box<G>) -> Self {
        Self { selected, guest: Arc::new(Mutex::new(guest)) }
    }
}

impl<G: ?Sized> Clone for Running<G> {
    fn clone(&self) -> Self {
        Self { selected: self.selected.clone(), guest: Arc::clone(&self.guest) }
    }
}

impl<G: Guest + ?Sized> Running<G> {
    pub fn again_after(&self) -> Option<u32> {
        self.guest.lock().again_after()
    }
}

/// A role without a policy is filled by the host, from the plan before.
#[derive(Clone, Default)]
pub struct Policies {
    pub bucketing: Option<Running<dyn Bucketing>>,
    pub reduction: Option<Running<dyn Reducing>>,
}

impl Policies {
    pub fn start(library: &dyn Library, selection: Selection) -> Result<Self, Refusal> {
        let bucketing = |selected: Selected| {
            library.bucketing(&selected.component, &selected.config()).map(|guest| Running::new(selected, guest))
        };
        let reduction = |selected: Selected| {
            library.reducing(&selected.component, &selected.config()).map(|guest| Running::new(selected, guest))
        };
        Ok(Self {
            bucketing: selection.bucketing.map(bucketing).transpose()?,
            reduction: selection.reduction.map(reduction).transpose()?,
        })
    }

    pub fn selection(&self) -> Selection {
        Selection {
            bucketing: self.bucketing.as_ref().map(|policy| policy.selected.clone()),
            reduction: self.reduction.as_ref().map(|policy| policy.selected.clone()),
        }
    }
}

/// A policy's failure to give a usable plan.
pub struct Unusable {
    pub policy: String,
    pub error: String,
}

impl From<Unusable> for Refusal {
    fn from(Unusable { policy, error }: Unusable) -> Self {
        Self::Invalid(format!("the policy {policy} gave no usable plan: {error}"))
    }
}

/// What a new plan is made from.
#[derive(Clone, Copy)]
pub struct PlanInputs<'a> {
    pub known: &'a Observations,
    pub before: &'a PlanSpec,
    pub log: &'a PolicyLog,
    pub step: u64,
}

/// The first half of a spec.
pub struct Grouping {
    pub bucketing: String,
    pub groups: Groups,
    pub is_tuned: bool,
}

impl PlanInputs<'_> {
    /// The buckets as they are, grown by any new parameters.
    pub fn kept_grouping(self) -> Grouping {
        let PlanSpec { bucketing, is_tuned, .. } = self.before;
        Grouping { bucketing: bucketing.clone(), groups: self.before.extended_groups(self.known), is_tuned: *is_tuned }
    }

    pub fn fallback_grouping(self) -> Grouping {
        Grouping { bucketing: FALLBACK.into(), is_tuned: false, ..self.kept_grouping() }
    }

    pub fn grouping(
        self,
        policy: Option<&Running<dyn Bucketing>>,
        recent: Option<&Recent>,
    ) -> Result<Grouping, Unusable> {
        let Some(policy) = policy else { return Ok(self.fallback_grouping()) };
        let offered = self.known.offered();
        let mut facts = self.known.facts(&offered);
        recent.inspect(|recent| recent.add_to(&mut facts, &offered, &self.before.groups));
        let answer = policy.guest.lock().plan(&facts);
        let groups = self.judge(policy, answer, |answer| validate::groups(answer, &offered, &self.known.parameters))?;
        Ok(Grouping { bucketing: policy.selected.component.name.clone(), groups, is_tuned: recent.is_some() })
    }

    pub fn fallback_spec(self, Grouping { bucketing, groups, is_tuned }: &Grouping) -> PlanSpec {
        PlanSpec { is_tuned: *is_tuned, ..self.before.with_fallback_recipes(bucketing, groups) }
    }

    pub fn spec(
        self,
        grouping: &Grouping,
        policy: Option<&Running<dyn Reducing>>,
        recent: Option<&Recent>,
    ) -> Result<PlanSpec, Unusable> {
        let Some(policy) = policy else { return Ok(self.fallback_spec(grouping)) };
        let (Grouping { bucketing, groups, is_tuned }, offered) = (grouping, self.known.offered());
        let mut position_of = vec![0; self.known.parameters.len()];
        offered.iter().enumerate().for_each(|(position, &at)| position_of[at] = position);
        let buckets: Groups = groups.iter().map(|group| group.iter().map(|&at| position_of[at]).collect()).collect();

        let mut facts = self.known.facts(&offered);
        recent.inspect(|recent| recent.add_to(&mut facts, &offered, &self.before.groups));
        let answer = {
            let mut guest = policy.guest.lock();
            guest.recipes(&facts, &buckets).map(|recipes| (recipes, guest.take_programs()))
        };
        let (recipes, programs) = self.judge(policy, answer, |(recipes, programs)| {
            let Observations { parameters, ranks, .. } = self.known;
            Ok((
                validate::recipes(recipes, groups, parameters)?,
                validate::programs(programs, &offered, parameters, *ranks)?,
            ))
        })?;
        let reduction = policy.selected.component.name.clone();
        let mut spec = PlanSpec {
            bucketing: bucketing.clone(),
            reduction,
            reduction_key: policy.selected.key(),
            groups: groups.clone(),
            recipes,
            programs,
            codec: None,
            is_tuned: *is_tuned,
        };
        spec.codec = spec.first_for_guest(self.known).map(|_| spec.reduction_key.clone());
        Ok(spec)
    }

    fn judge<G: Guest + ?Sized, A, T>(
        self,
        policy: &Running<G>,
        answer: Result<A, PolicyError>,
        validate: impl FnOnce(A) -> Result<T, String>,
    ) -> Result<T, Unusable> {
        let name = &policy.selected.component.name;
        let lines = policy.guest.lock().take_log();
        self.log.write(self.step, 0, name, lines);
        let checked = answer.map_err(|error| error.to_string()).and_then(validate);
        checked.map_err(|error| Unusable { policy: name.clone(), error })
    }
}
