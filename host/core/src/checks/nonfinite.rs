//! Traces gradients that are infinite or NaN to their step, rank and parameter.

use serde::{Deserialize, Serialize};

use crate::{Incident, IncidentKind, Parameter, name_ranks};

/// What one rank has found in its own gradients.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct NonFiniteGradient {
    /// The step.
    pub step: u64,
    /// The first that backward reached, and so the nearest to the cause.
    pub parameter: usize,
    /// Whether the loss is known to have been scaled.
    pub is_scaled: bool,
}

/// A step in which gradients were infinite or NaN.
#[derive(Clone, Debug)]
pub struct NonFinite {
    /// The step.
    pub step: u64,
    /// The first rank that had one of its own, if any did.
    pub rank: Option<usize>,
    /// The name of that rank's first.
    pub parameter: String,
    /// Whether the loss is known to have been scaled, in which case the scaler expects overflows.
    pub is_scaled: bool,
    /// The step, the ranks and the parameter, in words.
    pub text: String,
}

impl NonFinite {
    /// The steps in all ranks' findings, oldest first.
    pub fn of<'a>(findings: impl Iterator<Item = &'a [NonFiniteGradient]>, parameters: &[Parameter]) -> Vec<Self> {
        let mut all: Vec<_> =
            findings.enumerate().flat_map(|(rank, all)| all.iter().map(move |&one| (rank, one))).collect();
        all.sort_by_key(|(_, finding)| finding.step);
        let describe = |of_step: &[(usize, NonFiniteGradient)]| {
            let (rank, NonFiniteGradient { step, parameter, .. }) = of_step[0];
            let mut others: Vec<usize> =
                of_step.iter().map(|&(other, _)| other).filter(|&other| other != rank).collect();
            others.dedup();
            let name = parameters.get(parameter).map_or("", |parameter| &parameter.name);
            let also = if others.is_empty() {
                String::new()
            } else {
                format!(", and there was one on {} too", name_ranks(&others))
            };
            let text = format!(
                "step {step}: on rank {rank}, the first gradient that is infinite or NaN is that of {name}{also}"
            );
            let is_scaled = of_step.iter().any(|(_, finding)| finding.is_scaled);
            Self { step, rank: Some(rank), parameter: name.into(), is_scaled, text }
        };
        all.chunk_by(|a, b| a.1.step == b.1.step).map(describe).collect()
    }

    /// One that no rank had by itself.
    pub fn in_result(step: u64, is_scaled: bool, parameter: &Parameter) -> Self {
        let text = format!("step {step}: the gradient of {} overflowed as it was reduced", parameter.name);
        Self { step, rank: None, parameter: parameter.name.clone(), is_scaled, text }
    }

    /// For those who watch the job. It `is_dropped` if no rank keeps the step's result.
    pub fn incident(&self, is_dropped: bool) -> Incident {
        let kind = if is_dropped { IncidentKind::NonfiniteDropped } else { IncidentKind::Nonfinite };
        Incident { kind, step: self.step, rank: self.rank, parameter: self.parameter.clone() }
    }
}
