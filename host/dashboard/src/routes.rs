//! Which request gets which answer.

use std::sync::Arc;

use axum::extract::{FromRequestParts, Path, Query, State};
use axum::http::request::Parts;
use axum::http::{Method, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router, middleware};
use bucketline_reducer::{PlanRecord, StepRecord};
use serde::Deserialize;

use crate::events::EventStreams;
use crate::models::{Listing, Model, Models};
use crate::page;
use crate::refusal::Refusal;
use crate::server::StopSignal;
use crate::tokens::{self, Tokens};

const DEFAULT_LAST_STEPS: usize = 100;

/// The page's own files and the API, and nothing inline.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

struct Api {
    models: Arc<Models>,
    streams: EventStreams,
}

pub(crate) fn router(models: Arc<Models>, tokens: Tokens, stop: StopSignal) -> Router {
    Router::new()
        .route("/api/v1/models", get(list_models))
        .route("/api/v1/models/{number}/plan", get(plan))
        .route("/api/v1/models/{number}/steps", get(steps))
        .route("/api/v1/models/{number}/events", get(events))
        .method_not_allowed_fallback(async |method: Method| Refusal::WrongMethod(method))
        .route_layer(middleware::from_fn_with_state(Arc::new(tokens), tokens::require))
        .fallback(page::serve)
        .layer(middleware::map_response(add_protective_headers))
        .with_state(Arc::new(Api { models, streams: EventStreams::new(stop) }))
}

async fn add_protective_headers(response: Response) -> impl IntoResponse {
    let headers = [
        (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "no-referrer"),
        // The next job on this port may run another version of the page.
        (header::CACHE_CONTROL, "no-store"),
    ];
    (headers, response)
}

/// The model that a route's `{number}` names.
impl FromRequestParts<Arc<Api>> for Model {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, api: &Arc<Api>) -> Result<Self, Refusal> {
        let Path(number) = Path::from_request_parts(parts, api).await.map_err(|_| Refusal::BadModelNumber)?;
        api.models.get(number).ok_or(Refusal::NoSuchModel(number))
    }
}

async fn list_models(State(api): State<Arc<Api>>) -> Json<Vec<Listing>> {
    Json(api.models.list())
}

async fn plan(model: Model) -> Json<Arc<PlanRecord>> {
    Json(model.monitor.plan())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct StepsQuery {
    last: Option<usize>,
}

async fn steps(model: Model, uri: Uri) -> Result<Json<Vec<Arc<StepRecord>>>, Refusal> {
    let Query(StepsQuery { last }) =
        Query::try_from_uri(&uri).map_err(|_| Refusal::BadStepsQuery(uri.query().unwrap_or_default().to_owned()))?;
    Ok(Json(model.monitor.steps(last.unwrap_or(DEFAULT_LAST_STEPS))))
}

async fn events(State(api): State<Arc<Api>>, model: Model) -> Result<Response, Refusal> {
    // Reading the plan first means that no event on the stream is older than it.
    let plan = model.monitor.plan();
    api.streams.open(&plan, model.feed.subscribe())
}
