//! How far this process has come on each of its channels.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::graph::{BlockedCall, Position};
use crate::shm::SharedHeader;

/// The name of a process group's channel.
pub const GROUP: &str = "group";
const MOST_CALL_BYTES: usize = 80;

struct Registry {
    /// Oldest first.
    channels: Vec<Weak<Activity>>,
    /// How many channels of each name there have been, by process, so that a forked child counts from 0.
    counts: BTreeMap<(u32, String), usize>,
}

static REGISTRY: Mutex<Registry> = Mutex::new(Registry { channels: Vec::new(), counts: BTreeMap::new() });

/// One channel's part in that.
pub struct Activity {
    header: Weak<SharedHeader>,
    pub(super) id: u64,
    /// Stands for the store that its ranks found each other in.
    pub(super) store: u64,
    name: String,
    /// Among this process's channels of that name.
    number: usize,
    calls: AtomicU64,
    jobs: AtomicUsize,
    has_own_timeout: AtomicBool,
    /// The last call that had to wait. It may have ended since.
    blocked: Mutex<Option<BlockedCall>>,
}

/// A channel is not idle while one of these lives.
pub struct QueuedJob(Arc<Activity>);

impl Activity {
    pub(super) fn register(header: &Arc<SharedHeader>, name: &str, id: u64, store: u64) -> Arc<Self> {
        let mut registry = REGISTRY.lock();
        let count = registry.counts.entry((std::process::id(), name.into())).or_default();
        let activity = Arc::new(Self {
            header: Arc::downgrade(header),
            id,
            store,
            name: name.into(),
            number: std::mem::replace(count, *count + 1),
            calls: 0.into(),
            jobs: 0.into(),
            has_own_timeout: false.into(),
            blocked: Mutex::default(),
        });
        registry.channels.retain(|channel| channel.strong_count() > 0);
        registry.channels.push(Arc::downgrade(&activity));
        activity
    }

    pub fn set_calls_begun(&self, calls: u64) {
        self.calls.store(calls, Relaxed);
    }

    /// Whoever gives a call a timeout of its own may mean to go on after it, so that call is part of no deadlock.
    pub fn set_has_own_timeout(&self, has_own_timeout: bool) {
        self.has_own_timeout.store(has_own_timeout, Relaxed);
    }

    pub fn queue_job(self: &Arc<Self>) -> QueuedJob {
        self.jobs.fetch_add(1, Relaxed);
        QueuedJob(Arc::clone(self))
    }

    /// Notes that the `call` in progress waits for other ranks.
    pub fn record_blocked(&self, call: &str) {
        let call = &call[..call.floor_char_boundary(MOST_CALL_BYTES)];
        let call = call.split_once(" (").map_or(call, |(name, _arguments)| name);
        let place = format!("{call} on {} {}", self.name, self.number);
        let blocked = BlockedCall { position: self.position(), place };
        *self.blocked.lock() = (!self.has_own_timeout.load(Relaxed)).then_some(blocked);
    }

    pub(super) fn blocked(&self) -> Option<BlockedCall> {
        self.blocked.lock().clone()
    }

    pub(super) fn idle_position(&self) -> Option<Position> {
        (self.jobs.load(Acquire) == 0).then(|| self.position())
    }

    fn position(&self) -> Position {
        Position { channel: self.id, calls: self.calls.load(Relaxed) }
    }
}

impl Drop for QueuedJob {
    fn drop(&mut self) {
        self.0.jobs.fetch_sub(1, Release);
    }
}

/// The channels that this process has not left, oldest first. Those of a parent process are not among them.
pub(super) fn channels() -> Vec<(Arc<Activity>, Arc<SharedHeader>)> {
    let all: Vec<_> = REGISTRY.lock().channels.iter().filter_map(Weak::upgrade).collect();
    let with_headers =
        all.into_iter().filter_map(|activity| activity.header.upgrade().map(|header| (activity, header)));
    with_headers.filter(|(_, header)| !header.is_inherited() && !header.has_left(header.rank)).collect()
}

/// Whether a process group of this process runs on bucketline.
pub fn has_group_channel() -> bool {
    channels().iter().any(|(activity, _)| activity.name == GROUP)
}
