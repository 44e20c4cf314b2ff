//! When a collective stops waiting, and whom it blames.

use std::sync::atomic::{AtomicBool, Ordering};

use bucketline_core::name_ranks;

use crate::deadline::Deadline;
use crate::deadlock::{self, Activity};
use crate::last_seen::{describe_gone, describe_late};
use crate::shm::SharedHeader;
use crate::{Error, Result};

/// In each method, the `missing` ranks are those that this one waits for directly. Among several hosts they may
/// themselves be waiting, so the shared header is asked who is at the end of that chain.
pub struct Wait<'a> {
    pub header: &'a SharedHeader,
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
        let cause = deadlock::posted_on(self.header).map_or(cause, |deadlock| deadlock.text);
        Error::Peer { call: self.call.to_owned(), cause }
    }

    /// To be called after each slice of waiting.
    pub fn go_on(&self, deadline: &mut Deadline, missing: &[usize]) -> Result<()> {
        if self.cancelled.load(Ordering::Relaxed) {
            return Err(Error::Closed);
        }
        self.header.record_waiting();
        self.activity.record_blocked(self.call);
        deadline.watch.wait_on(self.activity);
        if self.header.has_stage_failed() || deadlock::posted_on(self.header).is_some() {
            return Err(self.explain(missing));
        }
        deadline.check(self.call, |within| {
            let late = self.suspects(missing).late;
            describe_late(self.header, if late.is_empty() { missing } else { &late }, &format!("arrive {within}"))
        })
    }

    /// On one host, nobody stands between this rank and the `missing` ones.
    fn suspects(&self, missing: &[usize]) -> Suspects {
        if self.header.spans_hosts() {
            Suspects { maybe_gone: (0..self.header.size).collect(), late: self.header.late_ranks() }
        } else {
            Suspects { maybe_gone: missing.to_vec(), late: missing.to_vec() }
        }
    }

    /// Names the first cause where it can be seen, and not merely the rank that noticed it first.
    pub fn explain(&self, missing: &[usize]) -> Error {
        let (header, gave_up) = (self.header, self.header.ranks_that_gave_up());
        let Suspects { maybe_gone, late } = self.suspects(missing);
        let is_gone = |&rank: &usize| header.is_gone(rank) && (!gave_up.contains(&rank) || header.is_unreachable(rank));
        let gone: Vec<usize> = maybe_gone.into_iter().filter(is_gone).collect();
        let late: Vec<usize> = late.into_iter().filter(|rank| !gave_up.contains(rank)).collect();
        let gave_up = if gave_up.is_empty() { "another rank".into() } else { name_ranks(&gave_up) };
        self.error(if !gone.is_empty() {
            describe_gone(header, &gone)
        } else if !late.is_empty() {
            describe_late(header, &late, &format!("arrive before {gave_up} gave up waiting"))
        } else {
            format!("{gave_up} gave up on it, after a timeout, an interrupt or an error there")
        })
    }
}
