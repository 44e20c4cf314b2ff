//! Each rendezvous in a store counts as a call of one more channel, since it needs all of that store's ranks.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::activity::Activity;
use super::graph::{BlockedCall, Position};
use crate::shm::SharedHeader;

struct Counts {
    in_progress: usize,
    /// For each store.
    finished: BTreeMap<u64, u64>,
}

static COUNTS: Mutex<Counts> = Mutex::new(Counts { in_progress: 0, finished: BTreeMap::new() });

pub struct RendezvousInProgress<'a> {
    name: &'a str,
}

impl<'a> RendezvousInProgress<'a> {
    /// Of the channel with this `name`.
    pub fn begin(name: &'a str) -> Self {
        COUNTS.lock().in_progress += 1;
        Self { name }
    }

    pub fn blocked_in(&self, store: u64) -> BlockedCall {
        let calls = COUNTS.lock().finished.get(&store).map_or(1, |finished| finished + 1);
        let hint = if self.name == "model" { ", such as a copy of a wrapper at its first use" } else { "" };
        BlockedCall {
            position: Position { channel: store, calls },
            place: format!("connecting a new {}{hint}", self.name),
        }
    }

    /// The ranks have found each other, and agree on the two ids.
    pub fn finish(&self, header: &Arc<SharedHeader>, channel: u64, store: u64) -> Arc<Activity> {
        *COUNTS.lock().finished.entry(store).or_default() += 1;
        Activity::register(header, self.name, channel, store)
    }
}

impl Drop for RendezvousInProgress<'_> {
    fn drop(&mut self) {
        COUNTS.lock().in_progress -= 1;
    }
}

/// None during any rendezvous, as a rank may not yet know which store that is in.
pub(super) fn idle_position(store: u64) -> Option<Position> {
    let counts = COUNTS.lock();
    let calls = *counts.finished.get(&store).filter(|_| counts.in_progress == 0)?;
    Some(Position { channel: store, calls })
}
