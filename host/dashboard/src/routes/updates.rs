//! What has happened lately, for clients that ask again and again. A browser has only six connections to a server for
//! all its tabs, so the page cannot keep one for a stream of events.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use bucketline_telemetry::{Status, Tick, Window};
use schemars::JsonSchema;
use serde::Serialize;
use tokio::{select, time};

use super::queries::{CheckedQuery, UpdatesQuery};
use super::state::Api;
use crate::models::Model;
use crate::refusal::Refusal;

const MAX_TICKS: usize = 300;
/// A request that is waiting when the model ends is answered at once, before the job's process can exit.
const WAIT: Duration = Duration::from_millis(300);

/// The latest ticks and the status, with counts that say when to fetch the swaps or the log again.
#[derive(Serialize, JsonSchema)]
pub(super) struct Updates {
    ticks: Vec<Tick>,
    status: Status,
    /// Whether no more will come: the model was dropped, the server is stopping, or this is a record.
    ended: bool,
    /// It grows whenever the history of swaps changes.
    swap_events: u64,
    /// It grows whenever the log changes.
    log_events: u64,
    /// It grows with each incident, whose step may have failed and so have no tick.
    incident_events: u64,
}

pub(super) async fn updates(
    State(api): State<Arc<Api>>,
    model: Model,
    CheckedQuery(query): CheckedQuery<UpdatesQuery>,
) -> Result<Response, Refusal> {
    let Model { archive, feed, steering, .. } = model;
    let mut subscription = feed.subscribe();
    // The feed closes only when nothing holds it.
    drop(feed);
    let ended = select! {
        biased;
        () = subscription.closed() => true,
        () = api.stop.raised() => true,
        () = time::sleep(if query.wait { WAIT } else { Duration::ZERO }) => false,
    };
    let gather = move || {
        let mut ticks = archive.ticks(Window { last: MAX_TICKS, until: u64::MAX })?;
        ticks.retain(|tick| query.since.is_none_or(|since| tick.step >= since));
        let totals = archive.totals();
        let (swap_events, log_events) = (totals.swap_events, totals.log_events);
        let incident_events = totals.nonfinite_steps + totals.replica_differences;
        Ok(Updates { ticks, status: archive.status(), ended, swap_events, log_events, incident_events })
    };
    // A record's ticks may have to be read from its file. A live model's must not wait behind long answers.
    let is_record = steering.is_none();
    if is_record { api.answers.json(gather).await } else { Ok(Json(gather()?).into_response()) }
}
