//! The routes' queries. An unknown key is refused, so that a misspelt one is not taken for the default.

use axum::extract::{FromRequestParts, Query};
use axum::http::request::Parts;
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::refusal::Refusal;

pub(super) trait Options: DeserializeOwned {
    /// For a refusal.
    const TAKES: &str;

    fn is_consistent(&self) -> bool {
        true
    }
}

pub(super) struct CheckedQuery<T>(pub(super) T);

impl<T: Options, S: Sync> FromRequestParts<S> for CheckedQuery<T> {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Refusal> {
        match Query::<T>::try_from_uri(&parts.uri) {
            Ok(Query(options)) if options.is_consistent() => Ok(Self(options)),
            _ => Err(Refusal::BadQuery { query: parts.uri.query().unwrap_or_default().into(), takes: T::TAKES }),
        }
    }
}

/// For a route that takes none, so that a later release can give it one without changing what any request means.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct NoQuery {}

impl Options for NoQuery {
    const TAKES: &str = "none";
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct PlanQuery {
    /// This plan, in place of the one that holds now.
    pub(super) version: Option<u64>,
}

impl Options for PlanQuery {
    const TAKES: &str = "version=V, a whole number from 0";
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct StepsQuery {
    /// How many steps, at most.
    pub(super) last: Option<usize>,
    /// Looks back from this step, inclusive, in place of the latest.
    pub(super) until: Option<u64>,
    /// This step alone, in place of last and until.
    pub(super) step: Option<u64>,
    /// This rank alone.
    pub(super) rank: Option<usize>,
}

impl Options for StepsQuery {
    const TAKES: &str = "last=N and until=K, or else step=K, and rank=R, each a whole number from 0";

    fn is_consistent(&self) -> bool {
        self.step.is_none() || (self.last.is_none() && self.until.is_none())
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct HistoryQuery {
    /// How many steps, at most.
    pub(super) last: Option<usize>,
    /// Looks back from this step, inclusive, in place of the latest.
    pub(super) until: Option<u64>,
}

impl Options for HistoryQuery {
    const TAKES: &str = "last=N and until=K, each a whole number from 0";
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct NormsQuery {
    /// How many steps, at most.
    pub(super) last: Option<usize>,
    /// Looks back from this step, inclusive, in place of the latest.
    pub(super) until: Option<u64>,
    /// This bucket of the last step's plan, in place of all together.
    pub(super) bucket: Option<usize>,
}

impl Options for NormsQuery {
    const TAKES: &str = "last=N, until=K and bucket=B, each a whole number from 0";
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct SummaryQuery {
    /// This plan alone, in place of all since the latest swap.
    pub(super) plan_version: Option<u64>,
    /// The last steps under this swap, in place of plan_version and until.
    pub(super) swap: Option<u64>,
    /// Looks back from this step, inclusive, in place of the latest.
    pub(super) until: Option<u64>,
}

impl Options for SummaryQuery {
    const TAKES: &str = "plan_version=V and until=K, or else swap=ID, each a whole number from 0";

    fn is_consistent(&self) -> bool {
        self.swap.is_none() || (self.plan_version.is_none() && self.until.is_none())
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct EventsQuery {
    /// Sends ticks in place of steps.
    #[serde(default)]
    pub(super) brief: bool,
}

impl Options for EventsQuery {
    const TAKES: &str = "brief=true or brief=false";
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct UpdatesQuery {
    /// Only the ticks from this step on, inclusive.
    pub(super) since: Option<u64>,
    /// Answers after 0.3 s, or as soon as the model ends.
    #[serde(default)]
    pub(super) wait: bool,
}

impl Options for UpdatesQuery {
    const TAKES: &str = "since=K, a whole number from 0, and wait=true or wait=false";
}
