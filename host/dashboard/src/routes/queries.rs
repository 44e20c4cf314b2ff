//! The routes' queries. An unknown key is refused, so that a misspelt one is not taken for the default.

use axum::extract::{FromRequestParts, Query};
use axum::http::request::Parts;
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

pub(super) struct Asked<T>(pub(super) T);

impl<T: Options, S: Sync> FromRequestParts<S> for Asked<T> {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Refusal> {
        match Query::<T>::try_from_uri(&parts.uri) {
            Ok(Query(options)) if options.is_consistent() => Ok(Self(options)),
            _ => Err(Refusal::BadQuery { query: parts.uri.query().unwrap_or_default().into(), takes: T::TAKES }),
        }
    }
}

/// For a route that takes none, so that a later release can give it one without changing what any request means.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct NoQuery {}

impl Options for NoQuery {
    const TAKES: &str = "none";
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct PlanQuery {
    pub(super) version: Option<u64>,
}

impl Options for PlanQuery {
    const TAKES: &str = "version=V, a whole number from 0";
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct StepsQuery {
    pub(super) last: Option<usize>,
    pub(super) until: Option<u64>,
    pub(super) step: Option<u64>,
    pub(super) rank: Option<usize>,
}

impl Options for StepsQuery {
    const TAKES: &str = "last=N and until=K, or else step=K, and rank=R, each a whole number from 0";

    fn is_consistent(&self) -> bool {
        self.step.is_none() || (self.last.is_none() && self.until.is_none())
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct HistoryQuery {
    pub(super) last: Option<usize>,
    pub(super) until: Option<u64>,
}

impl Options for HistoryQuery {
    const TAKES: &str = "last=N and until=K, each a whole number from 0";
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct SummaryQuery {
    pub(super) plan_version: Option<u64>,
    pub(super) until: Option<u64>,
}

impl Options for SummaryQuery {
    const TAKES: &str = "plan_version=V and until=K, each a whole number from 0";
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct EventsQuery {
    #[serde(default)]
    pub(super) brief: bool,
}

impl Options for EventsQuery {
    const TAKES: &str = "brief=true or brief=false";
}
