//! What a host knows of the others. Its leader writes that on the board, where all its ranks read it.
//!
//! Between hosts, collectives are counted in *stages*, from 1. A stage is one exchange of messages among all ranks,
//! and the tensors that follow it. A stage is *doomed* once it is known that some rank will never finish it. Earlier
//! ones go on, so a rank that has finished and exited takes no result from the slower ones.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::board::{Board, now_ns};
use super::layout::Signature;

/// A leader that has not been heard for this long, which is several heartbeats, no longer speaks for its host.
const SILENCE: Duration = Duration::from_millis(700);

/// Something that has happened to a rank, and cannot be undone.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Fate {
    GaveUp,
    Left,
    Died,
    Unreachable,
    Aborting,
    Warned,
}

#[derive(Serialize, Deserialize)]
struct Status {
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
    doomed: u64,
    /// Of any host's ranks, so that the cause of a failure never arrives after the failure.
    fates: Vec<(usize, Fate)>,
    /// One for each of its own ranks.
    statuses: Vec<Status>,
    deadlock: Vec<u8>,
    link_timeout: Duration,
}

impl Board {
    /// Notes the process of a rank on another host.
    pub fn introduce(&self, rank: usize, process: u64) {
        self.desk(rank).process.store(process | 1, SeqCst);
        self.desk(rank).news.heard_ns.store(now_ns(), SeqCst);
    }

    pub fn enter_stage(&self) {
        self.desk(self.rank).news.stage.fetch_add(1, SeqCst);
    }

    /// This rank's stage.
    pub fn stage(&self) -> u64 {
        self.desk(self.rank).news.stage.load(SeqCst)
    }

    /// Notes that every rank has entered this one's stage, which is news well before their next reports.
    pub fn note_opened(&self, signature: &str) {
        let news = &self.header().news;
        news.opened_as.post(signature.as_bytes(), now_ns());
        news.opened.store(self.stage(), SeqCst);
    }

    pub(super) fn stage_of(&self, rank: usize) -> u64 {
        self.desk(rank).news.stage.load(SeqCst).max(self.header().news.opened.load(SeqCst))
    }

    /// Where `rank` is known to have been since its last report.
    pub(super) fn fresher_signature(&self, rank: usize) -> Option<&Signature> {
        let news = &self.header().news;
        (self.desk(rank).news.stage.load(SeqCst) < news.opened.load(SeqCst)).then_some(&news.opened_as)
    }

    pub fn doom(&self, stage: u64) {
        let earliest = |doomed| (doomed == 0 || stage < doomed).then_some(stage.max(1));
        let _already_earlier = self.header().news.doomed.try_update(SeqCst, SeqCst, earliest);
    }

    /// Whether this rank's stage is doomed.
    pub fn is_doomed(&self) -> bool {
        (1..=self.stage()).contains(&self.header().news.doomed.load(SeqCst))
    }

    /// Notes the fate of a rank on another host. This host's own ranks are seen directly.
    pub fn note_fate(&self, rank: usize, fate: Fate) {
        if rank < self.size && !self.is_neighbour(rank) {
            let desk = self.desk(rank);
            let flag = match fate {
                Fate::GaveUp => &desk.gave_up,
                Fate::Left => &desk.left,
                Fate::Died => &desk.news.died,
                Fate::Unreachable => &desk.news.is_unreachable,
                Fate::Aborting => &desk.news.is_aborting,
                Fate::Warned => &desk.news.is_warned,
            };
            flag.store(1, SeqCst);
        }
    }

    /// Says that this rank is about to abort the work that it has queued on a device.
    pub fn announce_abort(&self) {
        self.desk(self.rank).news.is_aborting.store(1, SeqCst);
    }

    pub fn is_aborting(&self, rank: usize) -> bool {
        self.desk(rank).news.is_aborting.load(SeqCst) != 0
    }

    pub fn unwarned_devices(&self) -> &AtomicU64 {
        &self.desk(self.rank).news.unwarned_devices
    }

    /// Whether `rank` is known to use no more results from its devices. It is final once an abort is announced.
    pub fn is_warned(&self, rank: usize) -> bool {
        let news = &self.desk(rank).news;
        if self.is_neighbour(rank) { news.unwarned_devices.load(SeqCst) == 0 } else { news.is_warned.load(SeqCst) != 0 }
    }

    pub fn note_link_timeout(&self, timeout: Duration) {
        self.header().news.link_timeout_ms.fetch_max(timeout.as_millis().try_into().unwrap_or(u64::MAX), SeqCst);
    }

    pub fn link_timeout(&self) -> Duration {
        Duration::from_millis(self.header().news.link_timeout_ms.load(SeqCst))
    }

    /// For how long nothing has been heard of `rank`, on another host.
    pub fn silence_of(&self, rank: usize) -> Duration {
        Duration::from_nanos(now_ns().saturating_sub(self.desk(rank).news.heard_ns.load(SeqCst)))
    }

    pub fn note_waiting(&self) {
        self.desk(self.rank).news.waited_ns.store(now_ns(), SeqCst);
    }

    pub fn last_waited_ns(&self, rank: usize) -> u64 {
        self.desk(rank).news.waited_ns.load(SeqCst)
    }

    /// Replaces what this rank says of its waits, on any channel. One thread at a time may call it.
    pub fn post_stall(&self, bytes: &[u8]) {
        self.desk(self.rank).news.stall.replace(bytes);
    }

    pub fn stall_of(&self, rank: usize) -> Vec<u8> {
        self.desk(rank).news.stall.read()
    }

    /// Says that a call on this channel can never end, unless another rank has said so.
    pub fn post_deadlock(&self, bytes: &[u8]) {
        self.header().news.deadlock.write_once(bytes);
    }

    pub fn deadlock(&self) -> Vec<u8> {
        self.header().news.deadlock.read()
    }

    pub(super) fn is_lost(&self, rank: usize) -> bool {
        self.desk(rank).news.died.load(SeqCst) != 0 || self.is_unreachable(rank)
    }

    pub fn is_unreachable(&self, rank: usize) -> bool {
        self.desk(rank).news.is_unreachable.load(SeqCst) != 0
    }

    /// How `rank` came to be gone, if it is.
    pub fn end_of(&self, rank: usize) -> Option<Fate> {
        self.is_gone(rank).then(|| match (self.has_left(rank), self.is_unreachable(rank)) {
            (true, _) => Fate::Left,
            (false, true) => Fate::Unreachable,
            (false, false) => Fate::Died,
        })
    }

    /// Whether `rank`'s leader waits for it in a round.
    fn is_behind(&self, rank: usize) -> bool {
        let arrived = |rank| self.desk(rank).arrived.load(SeqCst);
        if self.is_neighbour(rank) {
            arrived(rank) < arrived(self.leader())
        } else {
            self.desk(rank).news.is_behind.load(SeqCst) != 0
        }
    }

    /// The ranks that hold this one up, on any host, as far as it can tell.
    pub fn laggards(&self) -> Vec<usize> {
        let is_silent = |leader: usize| leader != self.rank && self.silence_of(leader) > SILENCE;
        let lags = |&rank: &usize| {
            let leader = self.topology.leader_of(self.topology.host_of(rank));
            let is_late = self.stage_of(rank) < self.stage() || self.is_behind(rank);
            match (self.is_neighbour(rank), is_silent(leader)) {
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
        self.desk(self.rank).news.heard_ns.store(now, SeqCst);
        for &rank in self.neighbours().iter().filter(|&&rank| self.is_gone(rank)) {
            self.doom(self.stage_of(rank) + 1);
        }
        // Read before the fates, which then hold its cause.
        let doomed = self.header().news.doomed.load(SeqCst);
        let is_any_aborting = (0..self.size).any(|rank| self.is_aborting(rank));
        let fates_of = |rank| {
            let fates = self.has_given_up(rank).then_some(Fate::GaveUp).into_iter().chain(self.end_of(rank));
            let fates = fates.chain(self.is_aborting(rank).then_some(Fate::Aborting));
            fates.chain((is_any_aborting && self.is_warned(rank)).then_some(Fate::Warned)).map(move |fate| (rank, fate))
        };
        let status = |&rank: &usize| {
            let (stage, (posted_ns, place)) = (self.stage_of(rank), self.last_signature(rank));
            Status {
                stage,
                is_behind: self.is_behind(rank),
                place,
                since_ns: now.saturating_sub(posted_ns),
                since_waiting_ns: now.saturating_sub(self.last_waited_ns(rank).max(posted_ns)),
                stall: self.stall_of(rank),
            }
        };
        let fates = (0..self.size).flat_map(fates_of).collect();
        let statuses = self.neighbours().iter().map(status).collect();
        Report { doomed, fates, statuses, deadlock: self.deadlock(), link_timeout: self.link_timeout() }
    }

    /// Takes in the report of another `host`.
    pub fn hear(&self, host: usize, report: &Report) {
        let now = now_ns();
        for (&rank, status) in self.topology.ranks_of(host).iter().zip(&report.statuses) {
            let desk = self.desk(rank);
            desk.signatures[0].post(status.place.as_bytes(), now.saturating_sub(status.since_ns));
            desk.news.stage.fetch_max(status.stage, SeqCst);
            desk.news.is_behind.store(status.is_behind.into(), SeqCst);
            desk.news.heard_ns.store(now, SeqCst);
            desk.news.waited_ns.store(now.saturating_sub(status.since_waiting_ns), SeqCst);
            desk.news.stall.replace(&status.stall);
        }
        self.post_deadlock(&report.deadlock);
        self.note_link_timeout(report.link_timeout);
        report.fates.iter().for_each(|&(rank, fate)| self.note_fate(rank, fate));
        if report.doomed != 0 {
            self.doom(report.doomed);
        }
    }
}
