//! What all routes share.

use std::sync::Arc;

use axum::extract::{FromRequestParts, Path};
use axum::http::request::Parts;
use bucketline_core::Library;

use crate::answers::Answers;
use crate::events::EventStreams;
use crate::models::{Model, Models};
use crate::refusal::Refusal;
use crate::run;
use crate::server::StopSignal;
use crate::workers::Workers;

/// Each holds up to 64 MiB, from its first byte on.
const MAX_UPLOADS: usize = 4;
const MAX_TRIALS: usize = 8;
/// Counted apart, so that the view token cannot keep the full one from changing anything.
const MAX_LISTINGS: usize = 8;

pub(super) struct Api {
    pub(super) run: Arc<str>,
    pub(super) stop: StopSignal,
    pub(super) models: Arc<Models>,
    /// A viewer of a record has none.
    pub(super) library: Option<Arc<dyn Library>>,
    pub(super) answers: Answers,
    pub(super) streams: EventStreams,
    pub(super) uploads: Workers,
    pub(super) trials: Workers,
    pub(super) listings: Workers,
}

impl Api {
    pub(super) fn new(models: Arc<Models>, library: Option<Arc<dyn Library>>, stop: StopSignal) -> Self {
        Self {
            run: run::new_id(),
            stop: stop.clone(),
            models,
            library,
            answers: Answers::new(stop.clone()),
            uploads: Workers::new("uploads", MAX_UPLOADS, stop.clone()),
            trials: Workers::new("previews and swaps", MAX_TRIALS, stop.clone()),
            listings: Workers::new("listings of policies", MAX_LISTINGS, stop.clone()),
            streams: EventStreams::new(stop),
        }
    }
}

/// The model that a route's `{number}` names.
impl FromRequestParts<Arc<Api>> for Model {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, api: &Arc<Api>) -> Result<Self, Refusal> {
        let Path(number) = Path::from_request_parts(parts, api).await.map_err(|_| Refusal::BadModelNumber)?;
        api.models.get(number).ok_or(Refusal::NoSuchModel(number))
    }
}
