//! The meetings in one store count as the calls of a channel, since each needs all of that store's ranks.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::activity::Activity;
use super::graph::{BlockedCall, Position};
use crate::shm::Board;

struct Meetings {
    in_progress: usize,
    /// For each store.
    finished: BTreeMap<u64, u64>,
}

static MEETINGS: Mutex<Meetings> = Mutex::new(Meetings { in_progress: 0, finished: BTreeMap::new() });

pub struct MeetingInProgress<'a> {
    name: &'a str,
}

impl<'a> MeetingInProgress<'a> {
    /// Of the channel with this `name`.
    pub fn begin(name: &'a str) -> Self {
        MEETINGS.lock().in_progress += 1;
        Self { name }
    }

    pub fn blocked_in(&self, store: u64) -> BlockedCall {
        let calls = MEETINGS.lock().finished.get(&store).map_or(1, |finished| finished + 1);
        let hint = if self.name == "model" { ", such as a copy of a wrapper at its first use" } else { "" };
        BlockedCall {
            position: Position { channel: store, calls },
            place: format!("connecting a new {}{hint}", self.name),
        }
    }

    /// The ranks have found each other, and agree on the two ids.
    pub fn finish(&self, board: &Arc<Board>, channel: u64, store: u64) -> Arc<Activity> {
        *MEETINGS.lock().finished.entry(store).or_default() += 1;
        Activity::register(board, self.name, channel, store)
    }
}

impl Drop for MeetingInProgress<'_> {
    fn drop(&mut self) {
        MEETINGS.lock().in_progress -= 1;
    }
}

/// None during any meeting, as a rank may not yet know which store that is in.
pub(super) fn idle_position(store: u64) -> Option<Position> {
    let meetings = MEETINGS.lock();
    let calls = *meetings.finished.get(&store).filter(|_| meetings.in_progress == 0)?;
    Some(Position { channel: store, calls })
}
