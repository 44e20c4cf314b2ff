//! Carries a monitor's events from the training thread to the server's.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use axum::response::sse;
use bucketline_core::PlanRecord;
use bucketline_telemetry::{Event, Monitor, ProcessBound, Tick};
use parking_lot::Mutex;
use tokio::sync::watch;

/// How many events of each kind a client may fall behind before it loses the oldest.
const STEPS_AND_PLANS_KEPT: usize = 64;
const SWAPS_AND_FAULTS_KEPT: usize = 1024;
const SKIPS_AND_INCIDENTS_KEPT: usize = 256;
const LOG_LINES_KEPT: usize = 256;
/// Bucket timings, so that a large job keeps fewer steps. The monitor holds as many, so these cost nothing more.
const TIMINGS_KEPT: usize = 1 << 20;

/// An event on its way to the clients.
pub(crate) struct Update {
    /// Counts the model's events of all kinds.
    number: u64,
    pub(crate) event: Event,
    /// A step's.
    pub(crate) tick: Option<Tick>,
    /// The last plan announced up to and including this event, for a client that lost the announcement.
    pub(crate) latest_plan: Option<Arc<PlanRecord>>,
    /// Filled on the server's thread by the first client to get here, for all of them.
    pub(crate) serialised: OnceLock<sse::Event>,
}

/// Each kind has its own ring, so that a flood of steps or of log lines cannot push out a swap.
#[derive(Default)]
struct Rings {
    next_number: u64,
    latest_plan: Option<Arc<PlanRecord>>,
    steps_and_plans: VecDeque<Arc<Update>>,
    swaps_and_faults: VecDeque<Arc<Update>>,
    skips_and_incidents: VecDeque<Arc<Update>>,
    log_lines: VecDeque<Arc<Update>>,
}

impl Rings {
    fn push(&mut self, event: Event, tick: Option<Tick>) {
        if let Event::Plan(plan) = &event {
            self.latest_plan = Some(Arc::clone(plan));
        }
        let (ring, length) = match &event {
            Event::Step(step) => {
                (&mut self.steps_and_plans, (TIMINGS_KEPT / step.timing_count().max(1)).clamp(2, STEPS_AND_PLANS_KEPT))
            }
            Event::Plan(_) => (&mut self.steps_and_plans, STEPS_AND_PLANS_KEPT),
            Event::Skipped(_) | Event::Incident(_) => (&mut self.skips_and_incidents, SKIPS_AND_INCIDENTS_KEPT),
            Event::Swap(_) | Event::Fault(_) => (&mut self.swaps_and_faults, SWAPS_AND_FAULTS_KEPT),
            Event::Log(_) => (&mut self.log_lines, LOG_LINES_KEPT),
        };
        while ring.len() >= length {
            ring.pop_front();
        }
        let latest_plan = self.latest_plan.clone();
        ring.push_back(Arc::new(Update {
            number: self.next_number,
            event,
            tick,
            latest_plan,
            serialised: OnceLock::new(),
        }));
        self.next_number += 1;
    }

    fn oldest_from(&self, number: u64) -> Option<Arc<Update>> {
        [&self.steps_and_plans, &self.swaps_and_faults, &self.skips_and_incidents, &self.log_lines]
            .into_iter()
            .filter_map(|ring| ring.get(ring.partition_point(|update| update.number < number)))
            .min_by_key(|update| update.number)
            .cloned()
    }
}

/// One model's recent updates. The monitor owns it, so it closes when the monitor is dropped.
#[derive(Default)]
pub(crate) struct Feed {
    rings: Arc<Mutex<Rings>>,
    wake_signal: watch::Sender<()>,
}

impl Feed {
    /// A feed of `monitor`'s later events.
    pub(crate) fn attach(monitor: &Monitor) -> Arc<Self> {
        let feed = Arc::new(Self::default());
        let owned = ProcessBound::new(Arc::clone(&feed));
        monitor.listen(move |event, tick| {
            if let Some(feed) = owned.get() {
                feed.rings.lock().push(event.clone(), tick);
                // This fails only when nobody is watching.
                let _ = feed.wake_signal.send(());
            }
        });
        feed
    }

    /// The updates from now on. It does not keep the feed open.
    pub(crate) fn subscribe(&self) -> Subscription {
        let wake_signal = self.wake_signal.subscribe();
        Subscription { rings: Arc::clone(&self.rings), wake_signal, next_number: self.rings.lock().next_number }
    }
}

/// One client's place in a feed.
pub(crate) struct Subscription {
    rings: Arc<Mutex<Rings>>,
    wake_signal: watch::Receiver<()>,
    next_number: u64,
}

impl Subscription {
    /// Waits until the feed is closed, and reads nothing.
    pub(crate) async fn closed(&mut self) {
        while self.wake_signal.changed().await.is_ok() {}
    }

    /// How many updates were lost, and the one after them; `None` once the feed is closed and read to its end.
    pub(crate) async fn next(&mut self) -> Option<(u64, Arc<Update>)> {
        loop {
            if let Some(update) = self.rings.lock().oldest_from(self.next_number) {
                let lost = update.number - self.next_number;
                self.next_number = update.number + 1;
                return Some((lost, update));
            }
            // This reports an unseen update before it reports the closing.
            self.wake_signal.changed().await.ok()?;
        }
    }
}
