//! Where each rank of a channel is now, for threads that take no part in its collectives.

use std::sync::{Arc, Weak};
use std::time::Duration;

use serde::Serialize;

use crate::last_seen;
use crate::shm::SharedHeader;

/// What a rank is doing, as far as the others can tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum RankState {
    /// It is in no collective, or in one that all its ranks have reached.
    Working,
    /// It is in a collective that some rank has not reached.
    Waiting,
    /// It left a collective unfinished, after a timeout, an interrupt or an error.
    GaveUp,
    /// It left the group in good order.
    Left,
    /// Its process ended without leaving, or its host cannot be reached.
    Dead,
}

/// The latest that is known of one rank.
#[derive(Clone, Debug)]
pub struct RankObservation {
    /// What it is doing.
    pub state: RankState,
    /// The last collective that it entered, on any channel, such as "barrier #88".
    pub place: String,
    /// How long ago it entered that.
    pub since: Duration,
}

/// Looks at a channel's ranks without waiting for any of them. It does not keep the channel alive.
#[derive(Clone)]
pub struct RankObserver(pub(crate) Weak<SharedHeader>);

impl RankObserver {
    pub(crate) fn new(header: &Arc<SharedHeader>) -> Self {
        Self(Arc::downgrade(header))
    }

    /// One for each rank, in rank order; none once the channel is gone.
    pub fn observations(&self) -> Vec<RankObservation> {
        let Some(header) = self.0.upgrade() else { return Vec::new() };
        let gave_up = header.ranks_that_gave_up();
        let status = |rank: usize| {
            let last = last_seen::last_seen(header.process_of(rank)).unwrap_or_default();
            let state = if rank != header.rank && header.is_gone(rank) {
                if header.has_left(rank) { RankState::Left } else { RankState::Dead }
            } else if gave_up.contains(&rank) {
                RankState::GaveUp
            } else if last.is_waiting {
                RankState::Waiting
            } else {
                RankState::Working
            };
            RankObservation { state, place: last.place, since: last.since }
        };
        (0..header.size).map(status).collect()
    }
}
