//! Finds what a late rank did last, on any channel that it shares with this process.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use crate::error::name_ranks;
use crate::shm::{self, Board, Fate};

static BOARDS: Mutex<Vec<Weak<Board>>> = Mutex::new(Vec::new());

pub fn register(board: &Arc<Board>) {
    let mut boards = BOARDS.lock();
    boards.retain(|board| board.strong_count() > 0);
    boards.push(Arc::downgrade(board));
}

/// "rank 2 did not arrive within 600 s; it was last in barrier #88", for `late` ranks of `board`.
pub fn describe_late(board: &Board, late: &[usize], did_not: &str) -> String {
    let sentence = format!("{} did not {did_not}", name_ranks(late));
    match (late, late.first().and_then(|&first| last_seen(board.process_of(first))).map(|last| last.place)) {
        ([_], Some(place)) => format!("{sentence}; it was last in {place}"),
        ([first, ..], Some(place)) => format!("{sentence}; rank {first} was last in {place}"),
        _ => sentence,
    }
}

/// Names the `gone` ranks that died or were cut off, if any were, since others may have left only because of that.
pub fn describe_gone(board: &Board, gone: &[usize]) -> String {
    let ended = |fate| gone.iter().copied().filter(|&rank| board.end_of(rank) == Some(fate)).collect::<Vec<_>>();
    let (dead, unreachable) = (ended(Fate::Died), ended(Fate::Unreachable));
    if !unreachable.is_empty() {
        let ranks = name_ranks(&unreachable);
        return format!(
            "{ranks} cannot be reached; a host is down, or the network was cut for BUCKETLINE_LINK_TIMEOUT"
        );
    }
    let (ranks, fate) = if dead.is_empty() { (gone, "exited or left the group") } else { (&dead[..], "died") };
    format!(
        "{} {fate}; look for the cause in {} output",
        name_ranks(ranks),
        if ranks.len() == 1 { "its" } else { "their" }
    )
}

/// The last collective that a process entered.
#[derive(Default)]
pub struct LastSeen {
    pub place: String,
    pub since: Duration,
    /// Whether it waits for another rank, there or on another channel.
    pub is_waiting: bool,
}

pub fn last_seen(process: u64) -> Option<LastSeen> {
    let boards: Vec<_> = BOARDS.lock().iter().filter_map(Weak::upgrade).collect();
    let desks = || {
        boards.iter().flat_map(|board| {
            (0..board.size).filter(move |&rank| board.process_of(rank) == process).map(move |rank| (board, rank))
        })
    };
    let (posted_ns, place) = desks().map(|(board, rank)| board.last_signature(rank)).max()?;
    let since = Duration::from_nanos(shm::now_ns().saturating_sub(posted_ns));
    let is_waiting = desks().any(|(board, rank)| board.is_ahead(rank));
    (!place.is_empty()).then_some(LastSeen { place, since, is_waiting })
}
