//! The routes about policies, which may compile.

use std::sync::{Arc, Weak};

use axum::body::Body;
use axum::extract::rejection::PathRejection;
use axum::extract::{FromRequestParts, Path, State};
use axum::http::request::Parts;
use axum::{Extension, Json};
use bucketline_core::{PolicyInfo, Preview, Steering, SwapRecord, SwapRequest};

use super::queries::{CheckedQuery, NoQuery};
use super::state::Api;
use crate::bodies::{self, Limited};
use crate::models::Model;
use crate::refusal::Refusal;
use crate::timeouts::ClientTimeouts;

/// The model that a route names, for a request that takes long and so must not keep the model alive.
pub(super) struct WeakModel {
    number: usize,
    steering: Weak<dyn Steering>,
}

impl FromRequestParts<Arc<Api>> for WeakModel {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, api: &Arc<Api>) -> Result<Self, Refusal> {
        let Model { number, steering, .. } = Model::from_request_parts(parts, api).await?;
        Ok(Self { number, steering: steering.ok_or(Refusal::OnlyARecord)? })
    }
}

pub(super) async fn preview(
    State(api): State<Arc<Api>>,
    model: WeakModel,
    _: CheckedQuery<NoQuery>,
    Extension(timeouts): Extension<ClientTimeouts>,
    body: Body,
) -> Result<Json<Preview>, Refusal> {
    steer(&api, model, body, timeouts, |steering, request| Ok(steering.preview(request)?)).await
}

pub(super) async fn propose(
    State(api): State<Arc<Api>>,
    model: WeakModel,
    _: CheckedQuery<NoQuery>,
    Extension(timeouts): Extension<ClientTimeouts>,
    body: Body,
) -> Result<Json<Arc<SwapRecord>>, Refusal> {
    steer(&api, model, body, timeouts, |steering, request| Ok(steering.propose(request)?)).await
}

async fn steer<T: Send + 'static>(
    api: &Api,
    model: WeakModel,
    body: Body,
    timeouts: ClientTimeouts,
    call: fn(&dyn Steering, &SwapRequest) -> Result<T, Refusal>,
) -> Result<Json<T>, Refusal> {
    let request = bodies::swap_request(body, timeouts.pause).await?;
    let trial = move || call(&*model.steering.upgrade().ok_or(Refusal::NoSuchModel(model.number))?, &request);
    api.trials.reserve()?.run(trial).await.map(Json)
}

pub(super) async fn list_policies(
    State(api): State<Arc<Api>>,
    _: CheckedQuery<NoQuery>,
) -> Result<Json<Vec<PolicyInfo>>, Refusal> {
    let Some(library) = api.library.clone() else { return Ok(Json(Vec::new())) };
    api.listings.reserve()?.run(move || Ok(library.list()?)).await.map(Json)
}

pub(super) async fn upload(
    State(api): State<Arc<Api>>,
    name: Result<Path<String>, PathRejection>,
    _: CheckedQuery<NoQuery>,
    Extension(timeouts): Extension<ClientTimeouts>,
    body: Body,
) -> Result<Json<PolicyInfo>, Refusal> {
    let Path(name) = name.map_err(|_| Refusal::BadPolicyName)?;
    let library = api.library.clone().ok_or(Refusal::OnlyARecord)?;
    let component = Limited::component(body)?;
    let worker = api.uploads.reserve()?;
    let bytes = component.read(timeouts.pause).await?;
    worker.run(move || Ok(library.upload(&name, bytes)?)).await.map(Json)
}
