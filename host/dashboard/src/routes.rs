//! Which request gets which answer.

use std::sync::{Arc, Weak};

use axum::body::Body;
use axum::extract::rejection::PathRejection;
use axum::extract::{FromRequestParts, Path, Query, State};
use axum::http::request::Parts;
use axum::http::{Method, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post, put};
use axum::{Json, Router, middleware};
use bucketline_reducer::{Library, LogRecord, PlanRecord, PolicyInfo, Steering, StepRecord, SwapRecord, SwapRequest};
use serde::Deserialize;

use crate::bodies::{self, Limited};
use crate::events::EventStreams;
use crate::models::{Listing, Model, Models};
use crate::page;
use crate::refusal::Refusal;
use crate::server::StopSignal;
use crate::tokens::{self, Tokens};
use crate::workers::Workers;

const DEFAULT_LAST_STEPS: usize = 100;
/// Each holds up to 64 MiB, from its first byte on.
const MAX_UPLOADS: usize = 4;
const MAX_TRIALS: usize = 8;
/// Counted apart, so that the view token cannot keep the full one from changing anything.
const MAX_LISTINGS: usize = 8;

/// The page's own files and the API, and nothing inline.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

struct Api {
    models: Arc<Models>,
    library: Arc<dyn Library>,
    streams: EventStreams,
    uploads: Workers,
    trials: Workers,
    listings: Workers,
}

pub(crate) fn router(models: Arc<Models>, library: Arc<dyn Library>, tokens: Tokens, stop: StopSignal) -> Router {
    let api = Api {
        models,
        library,
        uploads: Workers::new("uploads", MAX_UPLOADS, stop.clone()),
        trials: Workers::new("previews and swaps", MAX_TRIALS, stop.clone()),
        listings: Workers::new("listings of policies", MAX_LISTINGS, stop.clone()),
        streams: EventStreams::new(stop),
    };
    Router::new()
        .route("/api/v1/models", get(list_models))
        .route("/api/v1/models/{number}/plan", get(plan))
        .route("/api/v1/models/{number}/steps", get(steps))
        .route("/api/v1/models/{number}/events", get(events))
        .route("/api/v1/models/{number}/swaps", get(swaps))
        .route("/api/v1/models/{number}/log", get(log))
        .route("/api/v1/models/{number}/preview", post(preview))
        .route("/api/v1/models/{number}/policy", put(propose))
        .route("/api/v1/policies", get(list_policies))
        .route("/api/v1/policies/{name}", put(upload))
        .method_not_allowed_fallback(async |method: Method| Refusal::WrongMethod(method))
        .route_layer(middleware::from_fn_with_state(Arc::new(tokens), tokens::require))
        .fallback(page::serve)
        .layer(middleware::from_fn(bodies::close_if_refused))
        .layer(middleware::map_response(add_protective_headers))
        .with_state(Arc::new(api))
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

/// Likewise, for a request that takes long and so must not keep the model alive.
struct WeakModel {
    number: usize,
    steering: Weak<dyn Steering>,
}

impl FromRequestParts<Arc<Api>> for WeakModel {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, api: &Arc<Api>) -> Result<Self, Refusal> {
        let Model { number, steering, .. } = Model::from_request_parts(parts, api).await?;
        Ok(Self { number, steering })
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

async fn swaps(model: Model) -> Json<Vec<Arc<SwapRecord>>> {
    Json(model.monitor.swaps())
}

async fn log(model: Model) -> Json<Vec<Arc<LogRecord>>> {
    Json(model.monitor.log())
}

async fn preview(State(api): State<Arc<Api>>, model: WeakModel, body: Body) -> Result<Json<PlanRecord>, Refusal> {
    steer(&api, model, body, |steering, request| Ok(steering.preview(request)?)).await
}

async fn propose(State(api): State<Arc<Api>>, model: WeakModel, body: Body) -> Result<Json<Arc<SwapRecord>>, Refusal> {
    steer(&api, model, body, |steering, request| Ok(steering.propose(request)?)).await
}

async fn steer<T: Send + 'static>(
    api: &Api,
    model: WeakModel,
    body: Body,
    call: fn(&dyn Steering, &SwapRequest) -> Result<T, Refusal>,
) -> Result<Json<T>, Refusal> {
    let request = bodies::swap_request(body).await?;
    let trial = move || call(&*model.steering.upgrade().ok_or(Refusal::NoSuchModel(model.number))?, &request);
    api.trials.reserve()?.run(trial).await.map(Json)
}

async fn list_policies(State(api): State<Arc<Api>>) -> Result<Json<Vec<PolicyInfo>>, Refusal> {
    let library = Arc::clone(&api.library);
    api.listings.reserve()?.run(move || Ok(library.list()?)).await.map(Json)
}

async fn upload(
    State(api): State<Arc<Api>>,
    name: Result<Path<String>, PathRejection>,
    body: Body,
) -> Result<Json<PolicyInfo>, Refusal> {
    let Path(name) = name.map_err(|_| Refusal::BadPolicyName)?;
    let component = Limited::component(body)?;
    let worker = api.uploads.reserve()?;
    let (library, bytes) = (Arc::clone(&api.library), component.read().await?);
    worker.run(move || Ok(library.upload(&name, bytes)?)).await.map(Json)
}
