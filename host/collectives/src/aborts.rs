//! How ranks warn each other before one aborts the collectives on its device, which passes stale data to the others.
//!
//! The rank announces the abort, and then waits until each other rank has answered that it is warned. A rank that it
//! cannot reach will not answer, but takes the same silence for a warning once the link's timeout has passed.

use std::sync::Weak;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use crate::RankObserver;
use crate::shm::{RankEvent, SharedHeader};

/// Beyond the link's timeout, a cut takes up to 2 s to show. The rest is for a rank that is short of processor time.
const TIME_TO_REACT: Duration = Duration::from_secs(4);

/// Stands for a device that takes the results of collectives for good. Dropping it answers an announced abort.
pub struct UnwarnedDevice(Weak<SharedHeader>);

impl Drop for UnwarnedDevice {
    fn drop(&mut self) {
        if let Some(header) = self.0.upgrade().filter(|header| !header.is_inherited()) {
            header.unwarned_devices().fetch_sub(1, SeqCst);
        }
    }
}

impl RankObserver {
    /// Makes a rank that is about to abort wait for one more device of this one.
    pub fn add_unwarned_device(&self) -> UnwarnedDevice {
        if let Some(header) = self.0.upgrade() {
            header.unwarned_devices().fetch_add(1, SeqCst);
        }
        UnwarnedDevice(self.0.clone())
    }

    /// Tells all ranks that this one is about to abort the work that it has queued on a device.
    pub fn announce_abort(&self) {
        self.0.upgrade().inspect(|header| header.announce_abort());
    }

    /// The ranks that have said so.
    pub fn aborters(&self) -> Vec<usize> {
        self.0
            .upgrade()
            .map_or(Vec::new(), |header| (0..header.size).filter(|&rank| header.is_aborting(rank)).collect())
    }

    /// Whether every other rank has answered the abort that was `announced` then, has ended, or has had the time to
    /// find itself [cut off](Self::is_cut_off).
    pub fn may_abort(&self, announced: Instant) -> bool {
        let Some(header) = self.0.upgrade() else { return true };
        let has_had_time = |rank| {
            let silence = if header.is_local(rank) { Duration::ZERO } else { header.silence_of(rank) };
            silence.max(announced.elapsed()) >= header.link_timeout() + TIME_TO_REACT
        };
        let has_ended = |rank| matches!(header.end_of(rank), Some(RankEvent::Left | RankEvent::Died));
        (0..header.size)
            .all(|rank| rank == header.rank || header.is_warned(rank) || has_ended(rank) || has_had_time(rank))
    }

    /// Whether some rank may abort without this one hearing of it: their link is cut, or a leader that served it ended.
    pub fn is_cut_off(&self) -> bool {
        let Some(header) = self.0.upgrade() else { return false };
        let lacks_leader = |rank| {
            header.is_gone(header.topology.leader_of(header.topology.host_of(rank)))
                || (header.leader() != header.rank && header.is_gone(header.leader()))
        };
        let mut distant = (0..header.size).filter(|&rank| !header.is_local(rank) && !header.has_left(rank));
        distant.any(|rank| {
            header.is_unreachable(rank) || (header.silence_of(rank) >= header.link_timeout() && lacks_leader(rank))
        })
    }
}
