//! How ranks warn each other before one aborts the collectives on its device, which passes stale data to the others.
//!
//! The rank announces the abort, and then waits until each other rank has answered that it is warned. A rank that it
//! cannot reach will not answer, but takes the same silence for a warning once the link's timeout has passed.

use std::sync::Weak;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use crate::RankObserver;
use crate::shm::{Board, Fate};

/// Beyond the link's timeout, a cut takes up to 2 s to show. The rest is for a rank that is short of processor time.
const TIME_TO_REACT: Duration = Duration::from_secs(4);

/// Stands for a device that takes the results of collectives for good. Dropping it answers an announced abort.
pub struct UnwarnedDevice(Weak<Board>);

impl Drop for UnwarnedDevice {
    fn drop(&mut self) {
        if let Some(board) = self.0.upgrade().filter(|board| !board.is_inherited()) {
            board.unwarned_devices().fetch_sub(1, SeqCst);
        }
    }
}

impl RankObserver {
    /// Makes a rank that is about to abort wait for one more device of this one.
    pub fn add_unwarned_device(&self) -> UnwarnedDevice {
        if let Some(board) = self.0.upgrade() {
            board.unwarned_devices().fetch_add(1, SeqCst);
        }
        UnwarnedDevice(self.0.clone())
    }

    /// Tells all ranks that this one is about to abort the work that it has queued on a device.
    pub fn announce_abort(&self) {
        self.0.upgrade().inspect(|board| board.announce_abort());
    }

    /// The ranks that have said so.
    pub fn aborters(&self) -> Vec<usize> {
        self.0.upgrade().map_or(Vec::new(), |board| (0..board.size).filter(|&rank| board.is_aborting(rank)).collect())
    }

    /// Whether every other rank has answered the abort that was `announced` then, has ended, or has had the time to
    /// find itself [cut off](Self::is_cut_off).
    pub fn may_abort(&self, announced: Instant) -> bool {
        let Some(board) = self.0.upgrade() else { return true };
        let has_had_time = |rank| {
            let silence = if board.is_neighbour(rank) { Duration::ZERO } else { board.silence_of(rank) };
            silence.max(announced.elapsed()) >= board.link_timeout() + TIME_TO_REACT
        };
        let has_ended = |rank| matches!(board.end_of(rank), Some(Fate::Left | Fate::Died));
        (0..board.size).all(|rank| rank == board.rank || board.is_warned(rank) || has_ended(rank) || has_had_time(rank))
    }

    /// Whether some rank may abort without this one hearing of it: their link is cut, or a leader that served it ended.
    pub fn is_cut_off(&self) -> bool {
        let Some(board) = self.0.upgrade() else { return false };
        let lacks_leader = |rank| {
            board.is_gone(board.topology.leader_of(board.topology.host_of(rank)))
                || (board.leader() != board.rank && board.is_gone(board.leader()))
        };
        let mut distant = (0..board.size).filter(|&rank| !board.is_neighbour(rank) && !board.has_left(rank));
        distant.any(|rank| {
            board.is_unreachable(rank) || (board.silence_of(rank) >= board.link_timeout() && lacks_leader(rank))
        })
    }
}
