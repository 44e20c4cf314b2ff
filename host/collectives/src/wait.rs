//! When a collective stops waiting, and whom it blames.

use std::sync::atomic::{AtomicBool, Ordering};

use bucketline_core::name_ranks;

use crate::deadlock::{self, Activity};
use crate::patience::Patience;
use crate::shm::Board;
use crate::whereabouts::{describe_gone, describe_late};
use crate::{Error, Result};

/// In each method, the `missing` ranks are those that this one waits for directly. Among several hosts they may
/// themselves be waiting, so the board is asked who is at the end of that chain.
pub struct Wait<'a> {
    pub board: &'a Board,
    pub call: &'a str,
    pub cancelled: &'a AtomicBool,
    pub activity: &'a Activity,
}

/// The ranks that a wait may be held up by.
struct Suspects {
    maybe_gone: Vec<usize>,
    late: Vec<usize>,
}

impl Wait<'_> {
    /// A deadlock comes first, since ranks give up and leave because of it.
    pub fn error(&self, cause: String) -> Error {
        let cause = deadlock::posted_on(self.board).map_or(cause, |deadlock| deadlock.text);
        Error::Peer { call: self.call.to_owned(), cause }
    }

    /// To be called after each slice of waiting.
    pub fn go_on(&self, patience: &mut Patience, missing: &[usize]) -> Result<()> {
        if self.cancelled.load(Ordering::Relaxed) {
            return Err(Error::Closed);
        }
        self.board.note_waiting();
        self.activity.note_blocked(self.call);
        patience.watch.wait_on(self.activity);
        if self.board.is_doomed() || deadlock::posted_on(self.board).is_some() {
            return Err(self.explain(missing));
        }
        patience.check(self.call, |within| {
            let late = self.suspects(missing).late;
            describe_late(self.board, if late.is_empty() { missing } else { &late }, &format!("arrive {within}"))
        })
    }

    /// On one host, nobody stands between this rank and the `missing` ones.
    fn suspects(&self, missing: &[usize]) -> Suspects {
        if self.board.spans_hosts() {
            Suspects { maybe_gone: (0..self.board.size).collect(), late: self.board.laggards() }
        } else {
            Suspects { maybe_gone: missing.to_vec(), late: missing.to_vec() }
        }
    }

    /// Names the first cause where it can be seen, and not merely the rank that noticed it first.
    pub fn explain(&self, missing: &[usize]) -> Error {
        let (board, quitters) = (self.board, self.board.quitters());
        let Suspects { maybe_gone, late } = self.suspects(missing);
        let is_gone = |&rank: &usize| board.is_gone(rank) && (!quitters.contains(&rank) || board.is_unreachable(rank));
        let gone: Vec<usize> = maybe_gone.into_iter().filter(is_gone).collect();
        let late: Vec<usize> = late.into_iter().filter(|rank| !quitters.contains(rank)).collect();
        let quitters = if quitters.is_empty() { "another rank".into() } else { name_ranks(&quitters) };
        self.error(if !gone.is_empty() {
            describe_gone(board, &gone)
        } else if !late.is_empty() {
            describe_late(board, &late, &format!("arrive before {quitters} gave up waiting"))
        } else {
            format!("{quitters} gave up on it, after a timeout, an interrupt or an error there")
        })
    }
}
