//! One thing that stands out.

use schemars::JsonSchema;
use serde::Serialize;

/// What stands out, and what to try.
#[derive(Debug, Default, Serialize, JsonSchema)]
pub struct Finding {
    /// Such as `late-rank`.
    pub kind: &'static str,
    pub(super) topic: Topic,
    pub(super) text: String,
    pub(super) advice: String,
    pub(super) step: Option<u64>,
    pub(super) rank: Option<usize>,
    pub(super) bucket: Option<usize>,
    pub(super) parameter: Option<String>,
    pub(super) suggestion: Option<Suggestion>,
    /// What it adds to an average step.
    #[serde(skip)]
    pub(super) cost_us: f64,
}

/// What a finding is about: lost time, or the gradients and the weights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(super) enum Topic {
    #[default]
    Time,
    Health,
}

/// A built-in policy to try, with its default config.
#[derive(Clone, Copy, Debug, Serialize, JsonSchema)]
pub(super) struct Suggestion {
    /// `bucketing` or `reduction`.
    pub(super) role: &'static str,
    pub(super) policy: &'static str,
    /// An estimate of what it would take off a step.
    pub(super) gain_us: f64,
}

pub(super) fn costliest(mut findings: Vec<Finding>, most: usize) -> Vec<Finding> {
    findings.sort_by(|a, b| b.cost_us.total_cmp(&a.cost_us));
    findings.truncate(most);
    findings
}
