//! Carries a monitor's events from the training thread to the server's.

use std::cell::RefCell;
use std::sync::{Arc, OnceLock};

use axum::response::sse;
use bucketline_reducer::{Event, Monitor, PlanRecord};
use tokio::sync::broadcast;

use crate::fork::ProcessBound;

/// How many events a client may fall behind before it loses the oldest.
const RING_LENGTH: usize = 64;

/// An event on its way to the clients.
pub(crate) struct Update {
    pub(crate) event: Event,
    /// The last plan announced up to and including this event, for a client that lost the announcement.
    pub(crate) latest_plan: Option<Arc<PlanRecord>>,
    /// Filled on the server's thread by the first client to get here, for all of them.
    pub(crate) serialised: OnceLock<sse::Event>,
}

/// A ring of one model's updates.
pub(crate) type Feed = broadcast::Sender<Arc<Update>>;
/// A [`Feed`] that is not kept open by this handle.
pub(crate) type WeakFeed = broadcast::WeakSender<Arc<Update>>;

/// A feed of `monitor`'s later events. The monitor owns it, so it closes when the monitor is dropped.
pub(crate) fn attach(monitor: &Monitor) -> WeakFeed {
    let feed = Feed::new(RING_LENGTH);
    let weak_feed = feed.downgrade();
    let feed = ProcessBound::new(feed);
    let latest_plan = RefCell::new(None);
    monitor.listen(move |event| {
        if let Event::Plan(plan) = event {
            latest_plan.replace(Some(Arc::clone(plan)));
        }
        if let Some(feed) = feed.get() {
            let latest_plan = latest_plan.borrow().clone();
            // This fails only when nobody is watching.
            let _ = feed.send(Arc::new(Update { event: event.clone(), latest_plan, serialised: OnceLock::new() }));
        }
    });
    weak_feed
}
