//! What a host knows of the others. Its leader writes that in the shared header, where all its ranks read it.
//!
//! Between hosts, collectives are counted in *stages*, from 1. A stage is one exchange of messages among all ranks,
//! and the tensors that follow it. A stage has *failed* once it is known that some rank will never finish it. Earlier
//! ones go on, so a rank that has finished and exited takes no result from the slower ones.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::header::{SharedHeader, now_ns};
use super::layout::Signature;

/// A leader that has not been heard for this long, which is several heartbeats, no longer speaks for its host.
const SILENCE: Duration = Duration::from_millis(700);

/// Something that has happened to a rank, and cannot be undone.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum RankEvent {
    GaveUp,
    Left,
    Died,
    Unreachable,
    Aborting,
    Warned,
}

#[derive(Serialize, Deserialize)]
struct RankReport {
    stage: u64,
    is_behind: bool,
    place: String,
    since_ns: u64,
    since_waiting_ns: u64,
    stall: Vec<u8>,
}

/// What a leader tells the other hosts.
#[derive(Serialize, Deserialize)]
pub struct Report {
    failed_stage: u64,
    /// Of any host's ranks, so that the cause of a failure never arrives after the failure.
    events: Vec<(usize, RankEvent)>,
    /// One for each of its own ranks.
    statuses: Vec<RankReport>,
    deadlock: Vec<u8>,
    link_timeout: Duration,
}

impl SharedHeader {
    /// Records the process of a rank on another host.
    pub fn register_remote(&self, rank: usize, process: u64) {
        self.record(rank).process.store(process | 1, SeqCst);
        self.record(rank).status.heard_ns.store(now_ns(), SeqCst);
    }

    pub fn enter_stage(&self) {
        self.record(self.rank).status.stage.fetch_add(1, SeqCst);
    }

    /// This rank's stage.
    pub fn stage(&self) -> u64 {
        self.record(self.rank).status.stage.load(SeqCst)
    }

    /// Records that every rank has entered this one's stage, which is known well before their next reports.
    pub fn record_opened(&self, signature: &str) {
        let status = &self.group().status;
        status.opened_as.post(signature.as_bytes(), now_ns());
        status.opened.store(self.stage(), SeqCst);
    }

    pub(super) fn stage_of(&self, rank: usize) -> u64 {
        self.record(rank).status.stage.load(SeqCst).max(self.group().status.opened.load(SeqCst))
    }

    /// Where `rank` is known to have been since its last report.
    pub(super) fn fresher_signature(&self, rank: usize) -> Option<&Signature> {
        let status = &self.group().status;
        (self.record(rank).status.stage.load(SeqCst) < status.opened.load(SeqCst)).then_some(&status.opened_as)
    }

    pub fn fail_stage(&self, stage: u64) {
        let earliest = |failed_stage| (failed_stage == 0 || stage < failed_stage).then_some(stage.max(1));
        let _already_earlier = self.group().status.failed_stage.try_update(SeqCst, SeqCst, earliest);
    }

    /// Whether this rank's stage has failed.
    pub fn has_stage_failed(&self) -> bool {
        (1..=self.stage()).contains(&self.group().status.failed_stage.load(SeqCst))
    }

    /// Records what has happened to a rank on another host. This host's own ranks are seen directly.
    pub fn record_event(&self, rank: usize, event: RankEvent) {
        if rank < self.size && !self.is_local(rank) {
            let record = self.record(rank);
            let flag = match event {
                RankEvent::GaveUp => &record.gave_up,
                RankEvent::Left => &record.left,
                RankEvent::Died => &record.status.died,
                RankEvent::Unreachable => &record.status.is_unreachable,
                RankEvent::Aborting => &record.status.is_aborting,
                RankEvent::Warned => &record.status.is_warned,
            };
            flag.store(1, SeqCst);
        }
    }

    /// Says that this rank is about to abort the work that it has queued on a device.
    pub fn announce_abort(&self) {
        self.record(self.rank).status.is_aborting.store(1, SeqCst);
    }

    pub fn is_aborting(&self, rank: usize) -> bool {
        self.record(rank).status.is_aborting.load(SeqCst) != 0
    }

    pub fn unwarned_devices(&self) -> &AtomicU64 {
        &self.record(self.rank).status.unwarned_devices
    }

    /// Whether `rank` is known to use no more results from its devices. It is final once an abort is announced.
    pub fn is_warned(&self, rank: usize) -> bool {
        let status = &self.record(rank).status;
        if self.is_local(rank) { status.unwarned_devices.load(SeqCst) == 0 } else { status.is_warned.load(SeqCst) != 0 }
    }

    pub fn record_link_timeout(&self, timeout: Duration) {
        self.group().status.link_timeout_ms.fetch_max(timeout.as_millis().try_into().unwrap_or(u64::MAX), SeqCst);
    }

    pub fn link_timeout(&self) -> Duration {
        Duration::from_millis(self.group().status.link_timeout_ms.load(SeqCst))
    }

    /// For how long nothing has been heard of `rank`, on another host.
    pub fn silence_of(&self, rank: usize) -> Duration {
        Duration::from_nanos(now_ns().saturating_sub(self.record(rank).status.heard_ns.load(SeqCst)))
    }

    pub fn record_waiting(&self) {
        self.record(self.rank).status.waited_ns.store(now_ns(), SeqCst);
    }

    pub fn last_waited_ns(&self, rank: usize) -> u64 {
        self.record(rank).status.waited_ns.load(SeqCst)
    }

    /// Replaces what this rank says of its waits, on any channel. One thread at a time may call it.
    pub fn post_stall(&self, bytes: &[u8]) {
        self.record(self.rank).status.stall.replace(bytes);
    }

    pub fn stall_of(&self, rank: usize) -> Vec<u8> {
        self.record(rank).status.stall.read()
    }

    /// Says that a call on this channel can never end, unless another rank has said so.
    pub fn post_deadlock(&self, bytes: &[u8]) {
        self.group().status.deadlock.write_once(bytes);
    }

    pub fn deadlock(&self) -> Vec<u8> {
        self.group().status.deadlock.read()
    }

    pub(super) fn is_lost(&self, rank: usize) -> bool {
        self.record(rank).status.died.load(SeqCst) != 0 || self.is_unreachable(rank)
    }

    pub fn is_unreachable(&self, rank: usize) -> bool {
        self.record(rank).status.is_unreachable.load(SeqCst) != 0
    }

    /// How `rank` came to be gone, if it is.
    pub fn end_of(&self, rank: usize) -> Option<RankEvent> {
        self.is_gone(rank).then(|| match (self.has_left(rank), self.is_unreachable(rank)) {
            (true, _) => RankEvent::Left,
            (false, true) => RankEvent::Unreachable,
            (false, false) => RankEvent::Died,
        })
    }

    /// Whether `rank`'s leader waits for it in a round.
    fn is_behind(&self, rank: usize) -> bool {
        let arrived = |rank| self.record(rank).arrived.load(SeqCst);
        if self.is_local(rank) {
            arrived(rank) < arrived(self.leader())
        } else {
            self.record(rank).status.is_behind.load(SeqCst) != 0
        }
    }

    /// The ranks that hold this one up, on any host, as far as it can tell.
    pub fn late_ranks(&self) -> Vec<usize> {
        let is_silent = |leader: usize| leader != self.rank && self.silence_of(leader) > SILENCE;
        let lags = |&rank: &usize| {
            let leader = self.topology.leader_of(self.topology.host_of(rank));
            let is_late = self.stage_of(rank) < self.stage() || self.is_behind(rank);
            match (self.is_local(rank), is_silent(leader)) {
                (true, is_silent) => is_late || (is_silent && rank == leader),
                (false, _) if is_silent(self.leader()) => false,
                (false, true) => rank == leader,
                (false, false) => is_late,
            }
        };
        (0..self.size).filter(|&rank| rank != self.rank).filter(lags).collect()
    }

    /// Looks at this host's ranks, for their leader to tell the other hosts.
    pub fn report(&self) -> Report {
        let now = now_ns();
        self.record(self.rank).status.heard_ns.store(now, SeqCst);
        for &rank in self.local_ranks().iter().filter(|&&rank| self.is_gone(rank)) {
            self.fail_stage(self.stage_of(rank) + 1);
        }
        // Read before the events, which then hold its cause.
        let failed_stage = self.group().status.failed_stage.load(SeqCst);
        let is_any_aborting = (0..self.size).any(|rank| self.is_aborting(rank));
        let events_of = |rank| {
            let events = self.has_given_up(rank).then_some(RankEvent::GaveUp).into_iter().chain(self.end_of(rank));
            let events = events.chain(self.is_aborting(rank).then_some(RankEvent::Aborting));
            events
                .chain((is_any_aborting && self.is_warned(rank)).then_some(RankEvent::Warned))
                .map(move |event| (rank, event))
        };
        let status = |&rank: &usize| {
            let (stage, (posted_ns, place)) = (self.stage_of(rank), self.last_signature(rank));
            RankReport {
                stage,
                is_behind: self.is_behind(rank),
                place,
                since_ns: now.saturating_sub(posted_ns),
                since_waiting_ns: now.saturating_sub(self.last_waited_ns(rank).max(posted_ns)),
                stall: self.stall_of(rank),
            }
        };
        let events = (0..self.size).flat_map(events_of).collect();
        let statuses = self.local_ranks().iter().map(status).collect();
        Report { failed_stage, events, statuses, deadlock: self.deadlock(), link_timeout: self.link_timeout() }
    }

    /// Takes in the report of another `host`.
    pub fn apply_report(&self, host: usize, report: &Report) {
        let now = now_ns();
        for (&rank, status) in self.topology.ranks_of(host).iter().zip(&report.statuses) {
            let record = self.record(rank);
            record.signatures[0].post(status.place.as_bytes(), now.saturating_sub(status.since_ns));
            record.status.stage.fetch_max(status.stage, SeqCst);
            record.status.is_behind.store(status.is_behind.into(), SeqCst);
            record.status.heard_ns.store(now, SeqCst);
            record.status.waited_ns.store(now.saturating_sub(status.since_waiting_ns), SeqCst);
            record.status.stall.replace(&status.stall);
        }
        self.post_deadlock(&report.deadlock);
        self.record_link_timeout(report.link_timeout);
        report.events.iter().for_each(|&(rank, event)| self.record_event(rank, event));
        if report.failed_stage != 0 {
            self.fail_stage(report.failed_stage);
        }
    }
}
