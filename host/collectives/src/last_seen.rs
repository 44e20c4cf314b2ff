//! Finds what a late rank did last, on any channel that it shares with this process.

use std::sync::{Arc, Weak};
use std::time::Duration;

use bucketline_core::name_ranks;
use parking_lot::Mutex;

use crate::deadlock;
use crate::shm::{self, RankEvent, SharedHeader};

/// A rank that was away for less before it left is not said to have been elsewhere.
const LONG_ABSENCE: Duration = Duration::from_secs(2);
const OTHER_BACKEND: &str = "perhaps in a collective of Gloo or NCCL that the other ranks did not make";

static HEADERS: Mutex<Vec<Weak<SharedHeader>>> = Mutex::new(Vec::new());

pub fn register(header: &Arc<SharedHeader>) {
    let mut headers = HEADERS.lock();
    headers.retain(|header| header.strong_count() > 0);
    headers.push(Arc::downgrade(header));
}

/// "rank 2 did not arrive within 600 s; it was last in barrier #88", for `late` ranks of `header`.
pub fn describe_late(header: &SharedHeader, late: &[usize], did_not: &str) -> String {
    let sentence = format!("{} did not {did_not}", name_ranks(late));
    let Some((first, last)) = late.first().and_then(|&first| Some((first, last_seen(header.process_of(first))?)))
    else {
        return sentence;
    };
    let sentence = format!("{sentence}; {} was last in {}", subject(late), last.place);
    if let Some(thread) = deadlock::active_thread_of(header, first) {
        format!("{sentence}, and waits for other ranks, which is a deadlock unless its thread {thread:?} ends it")
    } else if last.is_waiting || header.last_signature(first).1 == header.last_signature(header.rank).1 {
        sentence
    } else {
        let hint = if is_on_other_backend() { format!(", {OTHER_BACKEND}") } else { String::new() };
        format!("{sentence}, and has been outside bucketline for {:.1} s{hint}", last.outside.as_secs_f32())
    }
}

/// The first of `ranks`, in a sentence that has named them.
fn subject(ranks: &[usize]) -> String {
    if let [first, _, ..] = ranks { format!("rank {first}") } else { "it".into() }
}

fn is_on_other_backend() -> bool {
    !deadlock::has_group_channel()
}

/// A rank that waits in another backend's collective leaves when that times out. Its leaving is then not the cause.
fn describe_long_absence(header: &SharedHeader, left: &[usize]) -> Option<String> {
    let last = last_seen(header.process_of(*left.first()?))?;
    let waited = Duration::from_nanos(shm::now_ns().saturating_sub(header.last_signature(header.rank).0));
    (last.outside.min(waited) >= LONG_ABSENCE && is_on_other_backend()).then(|| {
        format!(
            "{} did not arrive; {} was outside bucketline for {:.1} s after {}, {OTHER_BACKEND}, and then left the group",
            name_ranks(left),
            subject(left),
            last.outside.as_secs_f32(),
            last.place
        )
    })
}

/// Names the `gone` ranks that died or were cut off, if any were, since others may have left only because of that.
pub fn describe_gone(header: &SharedHeader, gone: &[usize]) -> String {
    let ended = |event| gone.iter().copied().filter(|&rank| header.end_of(rank) == Some(event)).collect::<Vec<_>>();
    let (dead, unreachable) = (ended(RankEvent::Died), ended(RankEvent::Unreachable));
    if !unreachable.is_empty() {
        let ranks = name_ranks(&unreachable);
        return format!(
            "{ranks} cannot be reached; a host is down, or the network was cut for BUCKETLINE_LINK_TIMEOUT"
        );
    }
    if let Some(absence) = describe_long_absence(header, gone).filter(|_| dead.is_empty()) {
        return absence;
    }
    let (ranks, how) = if dead.is_empty() { (gone, "exited or left the group") } else { (&dead[..], "died") };
    format!(
        "{} {how}; look for the cause in {} output",
        name_ranks(ranks),
        if ranks.len() == 1 { "its" } else { "their" }
    )
}

/// The last collective that a process entered.
#[derive(Default)]
pub struct LastSeen {
    pub place: String,
    pub since: Duration,
    /// How long ago it last entered a collective or waited in one.
    pub outside: Duration,
    /// Whether it waits for another rank, there or on another channel.
    pub is_waiting: bool,
}

pub fn last_seen(process: u64) -> Option<LastSeen> {
    let headers: Vec<_> = HEADERS.lock().iter().filter_map(Weak::upgrade).collect();
    let records = || {
        headers.iter().flat_map(|header| {
            (0..header.size).filter(move |&rank| header.process_of(rank) == process).map(move |rank| (header, rank))
        })
    };
    let (posted_ns, place) = records().map(|(header, rank)| header.last_signature(rank)).max()?;
    let since = Duration::from_nanos(shm::now_ns().saturating_sub(posted_ns));
    let waited_ns = records().map(|(header, rank)| header.last_waited_ns(rank)).fold(posted_ns, u64::max);
    let outside = Duration::from_nanos(shm::now_ns().saturating_sub(waited_ns));
    let is_waiting = records().any(|(header, rank)| header.is_ahead(rank));
    (!place.is_empty()).then_some(LastSeen { place, since, outside, is_waiting })
}
