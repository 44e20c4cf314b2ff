//! The identity of a run, which tells a client that another job or record now answers at the same address.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;

use crate::refusal::Refusal;

const HEADER: &str = "bucketline-run";

/// It is no secret, and only has to differ from the last one.
pub(crate) fn new_id() -> Arc<str> {
    format!("{:016x}", RandomState::new().hash_one(std::process::id())).into()
}

/// Middleware that refuses a request which is meant for another run.
pub(crate) async fn require_same(
    State(id): State<Arc<str>>,
    request: Request,
    next: Next,
) -> Result<Response, Refusal> {
    match request.headers().get(HEADER) {
        Some(meant) if meant.as_bytes() != id.as_bytes() => Err(Refusal::OtherRun),
        _ => Ok(next.run(request).await),
    }
}
