//! The routes that only read.

use std::sync::Arc;

use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use bucketline_core::StepRecord;
use bucketline_telemetry::{MAX_TICKS, Status, Window};

use super::queries::{
    CheckedQuery, EventsQuery, HistoryQuery, NoQuery, NormsQuery, PlanQuery, StepsQuery, SummaryQuery,
};
use super::state::Api;
use crate::metrics;
use crate::models::{Listing, Model};
use crate::refusal::Refusal;
use crate::tokens::Access;

const DEFAULT_LAST_STEPS: usize = 100;
const DEFAULT_LAST_TICKS: usize = 300;
const MAX_STEPS: usize = 1024;
/// Bucket timings in one answer. Either gives about 50 MB.
const MAX_STEPS_TIMINGS: usize = 1 << 18;
const MAX_TRACE_TIMINGS: usize = 1 << 17;

type Shared = State<Arc<Api>>;
type Answer = Result<Response, Refusal>;

pub(super) async fn models(
    State(api): Shared,
    Extension(access): Extension<Access>,
    _: CheckedQuery<NoQuery>,
) -> Json<Vec<Listing>> {
    Json(api.models.list(&api.run, access == Access::Full))
}

pub(super) async fn plan(State(api): Shared, model: Model, CheckedQuery(query): CheckedQuery<PlanQuery>) -> Answer {
    let find = move || match query.version {
        Some(version) => model.archive.plan(version)?.ok_or(Refusal::NoSuchPlan(version)),
        None => Ok(model.archive.latest_plan()),
    };
    api.answers.json(find).await
}

pub(super) async fn steps(State(api): Shared, model: Model, CheckedQuery(query): CheckedQuery<StepsQuery>) -> Answer {
    api.answers.json(move || select(&model, &query, MAX_STEPS_TIMINGS)).await
}

pub(super) async fn trace(State(api): Shared, model: Model, CheckedQuery(query): CheckedQuery<StepsQuery>) -> Answer {
    api.answers.json(move || Ok(model.archive.trace(select(&model, &query, MAX_TRACE_TIMINGS)?)?)).await
}

fn select(model: &Model, query: &StepsQuery, max_timings: usize) -> Result<Vec<Arc<StepRecord>>, Refusal> {
    let last = query.step.map_or(query.last.unwrap_or(DEFAULT_LAST_STEPS).min(MAX_STEPS), |_| 1);
    let until = query.step.or(query.until).unwrap_or(u64::MAX);
    let steps = model.archive.steps(Window { last, until }, max_timings)?;
    if let Some(wanted) = query.step.filter(|&wanted| steps.last().is_none_or(|found| found.step != wanted)) {
        return Err(Refusal::NoSuchStep(wanted));
    }
    let Some(rank) = query.rank else { return Ok(steps) };
    let narrowed = |step: &Arc<StepRecord>| {
        let timing = step.ranks.iter().find(|timing| timing.rank == rank).ok_or(Refusal::NoSuchRank(rank))?;
        Ok(Arc::new(StepRecord { ranks: vec![timing.clone()], ..**step }))
    };
    steps.iter().map(narrowed).collect()
}

pub(super) async fn history(
    State(api): Shared,
    model: Model,
    CheckedQuery(query): CheckedQuery<HistoryQuery>,
) -> Answer {
    let last = query.last.unwrap_or(DEFAULT_LAST_TICKS).min(MAX_TICKS);
    api.answers.json(move || Ok(model.archive.ticks(Window { last, until: query.until.unwrap_or(u64::MAX) })?)).await
}

pub(super) async fn summary(
    State(api): Shared,
    model: Model,
    CheckedQuery(query): CheckedQuery<SummaryQuery>,
) -> Answer {
    let summarise = move || {
        if let Some(id) = query.swap {
            return model.archive.summary_of_swap(id)?.ok_or(Refusal::NoSuchSwap(id));
        }
        let until = query.until.unwrap_or(u64::MAX);
        match query.plan_version {
            Some(version) => model.archive.summary(version, until)?.ok_or(Refusal::NoSuchPlan(version)),
            None => model.archive.latest_summary(until)?.ok_or(Refusal::NoSuchStep(until)),
        }
    };
    api.answers.json(summarise).await
}

pub(super) async fn norms(State(api): Shared, model: Model, CheckedQuery(query): CheckedQuery<NormsQuery>) -> Answer {
    let window = Window {
        last: query.last.unwrap_or(DEFAULT_LAST_TICKS).min(MAX_STEPS),
        until: query.until.unwrap_or(u64::MAX),
    };
    api.answers.json(move || Ok(model.archive.norms(window, query.bucket)?)).await
}

/// It waits for no other answer, since it matters most when all else is stuck.
pub(super) async fn status(model: Model, _: CheckedQuery<NoQuery>) -> Json<Status> {
    Json(model.archive.status())
}

pub(super) async fn events(State(api): Shared, model: Model, CheckedQuery(query): CheckedQuery<EventsQuery>) -> Answer {
    // Reading the plan first means that no event on the stream is older than it.
    let plan = model.archive.latest_plan();
    api.streams.open(&plan, model.feed.subscribe(), query.brief)
}

pub(super) async fn swaps(State(api): Shared, model: Model, _: CheckedQuery<NoQuery>) -> Answer {
    api.answers.json(move || Ok(model.archive.swaps())).await
}

pub(super) async fn log(State(api): Shared, model: Model, _: CheckedQuery<NoQuery>) -> Answer {
    api.answers.json(move || Ok(model.archive.log())).await
}

pub(super) async fn metrics(State(api): Shared, _: CheckedQuery<NoQuery>) -> Answer {
    let shared = Arc::clone(&api);
    let text = api.answers.text(move || Ok(metrics::text(&shared.models.all(), &shared.streams)?)).await?;
    Ok(([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], text).into_response())
}
