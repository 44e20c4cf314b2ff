//! Which request gets which answer. `openapi.rs` lists the same routes, and a test holds it to them.

#[cfg(test)]
mod openapi;
mod queries;
mod reading;
mod state;
mod steering;
mod updates;

use std::sync::Arc;

use axum::http::{Method, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post, put};
use axum::{Router, middleware};
use bucketline_core::Library;

use self::queries::{CheckedQuery, NoQuery};
use self::state::Api;
use crate::models::Models;
use crate::refusal::Refusal;
use crate::server::StopSignal;
use crate::tokens::{self, Tokens};
use crate::{bodies, page, run};

/// The page's own files and the API, and nothing inline.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

pub(crate) fn router(
    models: Arc<Models>,
    library: Option<Arc<dyn Library>>,
    tokens: Tokens,
    stop: StopSignal,
) -> Router {
    let api = Api::new(models, library, stop);
    Router::new()
        .route("/api/v1/models", get(reading::models))
        .route("/api/v1/models/{number}/plan", get(reading::plan))
        .route("/api/v1/models/{number}/steps", get(reading::steps))
        .route("/api/v1/models/{number}/history", get(reading::history))
        .route("/api/v1/models/{number}/summary", get(reading::summary))
        .route("/api/v1/models/{number}/norms", get(reading::norms))
        .route("/api/v1/models/{number}/status", get(reading::status))
        .route("/api/v1/models/{number}/events", get(reading::events))
        .route("/api/v1/models/{number}/updates", get(updates::updates))
        .route("/api/v1/models/{number}/trace", get(reading::trace))
        .route("/api/v1/models/{number}/swaps", get(reading::swaps))
        .route("/api/v1/models/{number}/log", get(reading::log))
        .route("/api/v1/models/{number}/preview", post(steering::preview))
        .route("/api/v1/models/{number}/policy", put(steering::propose))
        .route("/api/v1/policies", get(steering::list_policies))
        .route("/api/v1/policies/{name}", put(steering::upload))
        .route("/api/v1/openapi.json", get(description))
        .route("/metrics", get(reading::metrics))
        .method_not_allowed_fallback(async |method: Method| Refusal::WrongMethod(method))
        .route_layer(middleware::from_fn_with_state(Arc::clone(&api.run), run::require_same))
        .route_layer(middleware::from_fn_with_state(Arc::new(tokens), tokens::require))
        .fallback(page::serve)
        .layer(middleware::from_fn(bodies::close_if_refused))
        .layer(middleware::map_response(add_protective_headers))
        .with_state(Arc::new(api))
}

async fn description(_: CheckedQuery<NoQuery>) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "application/json")], include_str!("openapi.json"))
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
