//! A change of policies that has been tried against a model, and waits to hold.

use std::sync::Arc;

use bucketline_core::plan::{Observations, PlanSpec};
use bucketline_core::{Bucketing, Library, Parameter, Reducing, Refusal};
use bucketline_telemetry::{Event, Monitor};

use super::running::{PlanInputs, Policies, Running, Selection, Unusable};
use crate::custom;
use crate::policy_log::PolicyLog;

/// New policies for the roles that it names. A named role without a policy goes to the host.
#[derive(Clone)]
pub struct Change {
    pub selection: Selection,
    pub bucketing: bool,
    pub reduction: bool,
    /// When an entry of the history is restored, the plan from which the host filled such a role then.
    pub basis: Option<Arc<PlanSpec>>,
}

impl Change {
    /// Changes the roles that `selection` has a policy for.
    pub fn to(selection: Selection) -> Self {
        Self {
            bucketing: selection.bucketing.is_some(),
            reduction: selection.reduction.is_some(),
            selection,
            basis: None,
        }
    }

    /// Those of its new policies.
    pub fn names(&self) -> String {
        let policies = [&self.selection.bucketing, &self.selection.reduction].into_iter().flatten();
        policies.map(|policy| &*policy.component.name).collect::<Vec<_>>().join(" with ")
    }

    /// The plan after this change, from the policies that would then hold.
    fn draft(
        &self,
        inputs: PlanInputs<'_>,
        bucketing: Option<&Running<dyn Bucketing>>,
        reduction: Option<&Running<dyn Reducing>>,
    ) -> Result<PlanSpec, Unusable> {
        let inputs = PlanInputs { before: self.basis.as_deref().unwrap_or(inputs.before), ..inputs };
        let grouping = if self.bucketing { inputs.grouping(bucketing, None)? } else { inputs.kept_grouping() };
        inputs.spec(&grouping, reduction, None)
    }

    pub fn applied_to(&self, active: &Selection) -> Selection {
        Selection {
            bucketing: if self.bucketing { &self.selection } else { active }.bucketing.clone(),
            reduction: if self.reduction { &self.selection } else { active }.reduction.clone(),
        }
    }
}

pub struct Candidate {
    pub change: Change,
    policies: Policies,
    pub spec: PlanSpec,
    /// The plan that `spec` was made beside; after another, it must be made again.
    pub beside_version: Option<u64>,
}

impl Candidate {
    /// Starts the policies and gets a plan from them. `active` fills the role that does not change.
    pub fn try_out(
        library: &dyn Library,
        change: Change,
        active: &Selection,
        inputs: PlanInputs<'_>,
    ) -> Result<Self, Refusal> {
        // The running job's own instances are not to be touched from here, and kept buckets need no policy.
        let selection = change.applied_to(&Selection { bucketing: None, reduction: active.reduction.clone() });
        let policies = Policies::start(library, selection)?;
        let spec = change.draft(inputs, policies.bucketing.as_ref(), policies.reduction.as_ref())?;

        if let Some(policy) = policies.reduction.as_ref().filter(|_| change.reduction || inputs.before.codec.is_none())
            && let Some(group) = spec.first_for_guest(inputs.known)
        {
            let (component, PlanInputs { known, log, step, .. }) = (&policy.selected.component, inputs);
            let mut codec = library.codec(component, &policy.selected.config())?;
            let outcome = custom::try_once(&mut *codec, group.iter().map(|&at| &known.parameters[at]), known.ranks);
            log.write(step, 0, &component.name, codec.take_log());
            let failed = |error| format!("the policy {} failed on a trial gradient: {error}", component.name);
            outcome.map_err(|error| Refusal::Invalid(failed(error)))?;
        }
        Ok(Self { change, policies, spec, beside_version: None })
    }

    /// Makes the spec again, for a job that has moved on.
    pub fn refresh(&mut self, active: &Policies, inputs: PlanInputs<'_>) -> Result<(), Unusable> {
        let Self { change, policies, .. } = self;
        let reduction = if change.reduction { &policies.reduction } else { &active.reduction };
        self.spec = change.draft(inputs, policies.bucketing.as_ref(), reduction.as_ref())?;
        Ok(())
    }

    pub fn replace(self, active: &mut Policies) {
        if self.change.bucketing {
            active.bucketing = self.policies.bucketing;
        }
        if self.change.reduction {
            active.reduction = self.policies.reduction;
        }
    }
}

/// Tries policies against a model that no job runs. The monitor has their plan and their log.
pub fn rehearse(
    library: &dyn Library,
    selection: Selection,
    parameters: Vec<Parameter>,
    ranks: usize,
) -> Result<Arc<Monitor>, Refusal> {
    let (known, log) = (Observations::new(parameters, ranks, 1), PolicyLog::new());
    let inputs = PlanInputs { known: &known, before: &PlanSpec::default(), log: &log, step: 0 };
    let candidate = Candidate::try_out(library, Change::to(selection), &Selection::default(), inputs)?;
    log.monitor.publish(Event::Plan(Arc::new(candidate.spec.record(0, &known))));
    Ok(log.monitor)
}
