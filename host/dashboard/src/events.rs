//! One client's stream of server-sent events.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use bucketline_core::PlanRecord;
use bucketline_telemetry::Event;
use futures_util::{FutureExt, StreamExt, stream};
use serde::Serialize;
use serde_json::json;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::{select, task};

use crate::feed::{Subscription, Update};
use crate::refusal::Refusal;
use crate::server::StopSignal;

/// Over all models. It is below the limit on connections, so that the other routes still answer.
const MAX_CLIENTS: usize = 128;
/// Keeps proxies from closing a quiet stream, and shows up a client that vanished.
const KEEP_ALIVE: Duration = Duration::from_secs(10);

/// Opens event streams, up to a limit.
pub(crate) struct EventStreams {
    places: Arc<Semaphore>,
    stop: StopSignal,
    lost: Arc<AtomicU64>,
}

impl EventStreams {
    pub(crate) fn new(stop: StopSignal) -> Self {
        Self { places: Arc::new(Semaphore::new(MAX_CLIENTS)), stop, lost: Arc::default() }
    }

    pub(crate) fn clients(&self) -> usize {
        MAX_CLIENTS - self.places.available_permits()
    }

    /// The events that clients have been told they lost.
    pub(crate) fn lost(&self) -> u64 {
        self.lost.load(Relaxed)
    }

    /// A stream of `plan`, then `updates`, then `end`. A `brief` one has ticks in place of steps.
    pub(crate) fn open(&self, plan: &PlanRecord, updates: Subscription, brief: bool) -> Result<Response, Refusal> {
        let place = Arc::clone(&self.places).try_acquire_owned();
        let place = place.map_err(|_| Refusal::TooManyEventClients(MAX_CLIENTS))?;
        let (stop, lost) = (self.stop.clone(), Arc::clone(&self.lost));
        let client = Client { updates, brief, plan_version: plan.version, stop, lost, _place: place };
        let live = stream::unfold(client, |mut client| async move {
            let events = client.next_events().await?;
            Some((stream::iter(events), client))
        });
        let events = stream::iter([named("plan", plan)])
            .chain(live.flatten())
            .chain(stream::iter([named("end", &json!({}))]))
            .map(Ok::<_, Infallible>);
        // Without this header nginx holds events back until its buffer is full.
        let unbuffered = [("x-accel-buffering", "no")];
        Ok((unbuffered, Sse::new(events).keep_alive(KeepAlive::new().interval(KEEP_ALIVE))).into_response())
    }
}

struct Client {
    updates: Subscription,
    brief: bool,
    /// The last plan that this client was sent.
    plan_version: u64,
    stop: StopSignal,
    lost: Arc<AtomicU64>,
    _place: OwnedSemaphorePermit,
}

impl Client {
    /// What to send next; `None` once the model or the server has ended.
    async fn next_events(&mut self) -> Option<Vec<sse::Event>> {
        // A client that is always behind must not keep the thread from the others.
        task::coop::consume_budget().await;
        let (lost, update) = select! {
            // The last steps go out before a stop is heeded.
            biased;
            received = self.updates.next() => received?,
            () = self.stop.raised() => self.updates.next().now_or_never()??,
        };
        self.lost.fetch_add(lost, Relaxed);
        let loss = (lost > 0).then(|| named("lost", &json!({ "events": lost })));
        Some(loss.into_iter().chain(self.events_for(&update)).collect())
    }

    /// The latest plan goes first if the client lost that plan's own event.
    fn events_for(&mut self, update: &Update) -> Vec<sse::Event> {
        let mut events = Vec::new();
        if let Some(plan) = update.latest_plan.as_ref().filter(|plan| plan.version != self.plan_version) {
            self.plan_version = plan.version;
            if !matches!(update.event, Event::Plan(_)) {
                events.push(named("plan", plan));
            }
        }
        if let Some(tick) = update.tick.filter(|_| self.brief) {
            events.push(named("tick", &tick));
            return events;
        }
        let serialised = update.serialised.get_or_init(|| match &update.event {
            Event::Plan(plan) => named("plan", plan),
            Event::Step(step) => named("step", step),
            Event::Swap(swap) => named("swap", swap),
            Event::Skipped(step) => named("skipped", &json!({ "step": step })),
            Event::Incident(incident) => named("incident", incident),
            Event::Fault(fault) => named("fault", fault),
            Event::Log(line) => named("log", line),
        });
        events.push(serialised.clone());
        events
    }
}

fn named(name: &'static str, data: &impl Serialize) -> sse::Event {
    sse::Event::default().event(name).json_data(data).expect("records hold no map with keys other than strings")
}
