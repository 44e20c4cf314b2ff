//! A sequence of collectives among a fixed set of ranks.

use std::fmt::{self, Write};
use std::hash::{DefaultHasher, Hasher};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use crate::deadlock::{self, Activity};
use crate::net::{Links, Switchboard, Uninherited};
use crate::patience::Patience;
use crate::shm::{Board, Inbox, PeerSegments, SIGNATURE_BYTES, Slots};
use crate::wait::Wait;
use crate::whereabouts::{self, describe_gone};
use crate::{Error, MAX_RANKS, Network, RankObserver, Result, Store, meeting};

/// One process's place in a group.
#[derive(Clone, Copy, Debug)]
pub struct Membership {
    /// This process's rank, from 0.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// How long to wait for another rank.
    pub timeout: Duration,
}

/// What a collective is called in errors. It must be the same on every rank, and is checked to be.
#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    /// Such as "all_reduce".
    pub name: &'a str,
    /// Anything else that the ranks must agree on, such as a shape.
    pub about: &'a str,
}

impl<'a> Call<'a> {
    /// A call with nothing more to agree on.
    pub fn named(name: &'a str) -> Self {
        Self { name, about: "" }
    }
}

/// Carries collectives, one at a time, in the same order on every rank.
pub struct Channel {
    slots: Slots,
    /// Of a leader among several hosts. Dropped after the slots, so that its farewell says that this rank has left.
    pub(crate) links: Option<Uninherited<Links>>,
    /// Among several hosts, until a lane or a mailbox takes it.
    pub(crate) switchboard: Option<Uninherited<Switchboard>>,
    pub(crate) peer_segments: PeerSegments,
    pub(crate) bytes_sent: u64,
    pub(crate) cancelled: Arc<AtomicBool>,
    pub(crate) activity: Arc<Activity>,
    timeout: Duration,
    sequence: u64,
    /// Describes the collective in progress.
    pub(crate) signature: String,
    /// Whether the next round is that collective's first.
    unverified: bool,
    failure: Option<Error>,
}

impl Channel {
    /// Waits until every rank has called this with the same `name`. A name may be used again afterwards.
    pub fn connect(store: &dyn Store, name: &str, member: Membership) -> Result<Self> {
        Self::connect_over(&Network::from_environment()?, store, name, member)
    }

    /// The same, with settings that do not come from the environment.
    pub fn connect_over(network: &Network, store: &dyn Store, name: &str, member: Membership) -> Result<Self> {
        let Membership { rank, size, .. } = member;
        if rank >= size || size > MAX_RANKS {
            return Err(Error::Invalid(format!(
                "rank {rank} of {size} is not possible; the most ranks is {MAX_RANKS}"
            )));
        }
        meeting::meet(store, name, member, network)
    }

    pub(crate) fn start(
        slots: Slots,
        activity: Arc<Activity>,
        timeout: Duration,
        links: Option<Uninherited<Links>>,
        switchboard: Option<Uninherited<Switchboard>>,
    ) -> Result<Self> {
        whereabouts::register(&slots.board);
        let mut channel = Self {
            slots,
            links,
            switchboard,
            peer_segments: PeerSegments::default(),
            bytes_sent: 0,
            cancelled: Arc::default(),
            activity,
            timeout,
            sequence: 0,
            signature: String::new(),
            unverified: false,
            failure: None,
        };
        channel.barrier(Call::named("setup"))?;
        Ok(channel)
    }

    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.board().rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.board().size
    }

    /// The number of hosts that the ranks are on.
    pub fn hosts(&self) -> usize {
        self.board().topology.hosts()
    }

    /// How many threads this rank may use for one large loop.
    pub fn threads(&self) -> usize {
        crate::cores::share_among(self.board().neighbours().len())
    }

    /// Replaces the time to wait for another rank, and returns the old one.
    pub fn set_timeout(&mut self, timeout: Duration) -> Duration {
        std::mem::replace(&mut self.timeout, timeout)
    }

    /// Runs `calls` under a `timeout` of their own. The caller may mean to go on once that has passed, so they never
    /// count as part of a deadlock.
    pub fn with_timeout<T>(&mut self, timeout: Duration, calls: impl FnOnce(&mut Self) -> T) -> T {
        let usual = self.set_timeout(timeout);
        self.activity.set_has_own_timeout(true);
        let output = calls(self);
        self.activity.set_has_own_timeout(false);
        self.timeout = usual;
        output
    }

    /// The bytes of tensors that have gone from this rank to others, counted once for each receiver. Among several
    /// hosts, a leader's include those that it passes on, and another host counts as one receiver.
    pub fn bytes_sent(&self) -> u64 {
        self.bytes_sent
    }

    /// How many collectives it has begun.
    pub fn collectives(&self) -> u64 {
        self.sequence
    }

    /// The time to wait for another rank.
    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// A way for other threads to see where the ranks are.
    pub fn observer(&self) -> RankObserver {
        RankObserver::new(self.board())
    }

    /// Returns once every rank has called it.
    pub fn barrier(&mut self, call: Call<'_>) -> Result<()> {
        self.begin(call, format_args!(""))?;
        if self.spans_hosts() { self.open_stage(&[]).map(drop) } else { self.exchange() }
    }

    pub(crate) fn board(&self) -> &Arc<Board> {
        &self.slots.board
    }

    pub(crate) fn spans_hosts(&self) -> bool {
        self.board().spans_hosts()
    }

    /// The last round's slots, and this rank's slot for the next.
    pub(crate) fn boxes(&mut self) -> (Inbox<'_>, &mut [u8]) {
        self.slots.boxes()
    }

    /// See [`Slots::own_pieces`].
    pub(crate) fn own_pieces(&mut self, piece_bytes: usize) -> impl Iterator<Item = &mut [u8]> {
        self.slots.own_pieces(piece_bytes)
    }

    /// Starts a collective. `terms` must give all that decides its rounds, since agreeing on it keeps ranks in step.
    pub(crate) fn begin(&mut self, call: Call<'_>, terms: fmt::Arguments<'_>) -> Result<()> {
        if let Some(failure) = &self.failure {
            return Err(Error::Broken(Box::new(failure.clone())));
        }
        let text = &mut self.signature;
        text.clear();
        let _infallible = match (call.about, terms.as_str()) {
            ("", Some("")) => write!(text, "{} #{}", call.name, self.sequence),
            ("", _) => write!(text, "{} #{} ({terms})", call.name, self.sequence),
            (about, Some("")) => write!(text, "{} #{} ({about})", call.name, self.sequence),
            (about, _) => write!(text, "{} #{} ({about}; {terms})", call.name, self.sequence),
        };
        shorten(text);
        if let Some(deadlock) = deadlock::posted_on(&self.slots.board) {
            // This call would pair with the one that other ranks are about to fail in.
            return Err(self.fail(Error::Peer { call: self.signature.clone(), cause: deadlock.text }));
        }
        let text = &self.signature;
        self.slots.sign(text.as_bytes());
        self.sequence += 1;
        self.activity.set_calls_begun(self.sequence);
        self.unverified = true;
        Ok(())
    }

    /// One round: hands this rank's slot to the others on its host, and waits for theirs.
    pub(crate) fn round(&mut self) -> Result<()> {
        self.meet().map_err(|error| self.abandon_stage(error))
    }

    /// A round of a collective on one host. The first also compares the signatures.
    pub(crate) fn exchange(&mut self) -> Result<()> {
        self.round()?;
        if std::mem::take(&mut self.unverified)
            && let Some(signatures) = self.slots.differing_signatures()
        {
            return Err(Error::disagreement(&signatures));
        }
        Ok(())
    }

    /// Gives up for good, and tells the other ranks at once. For errors that leave this rank out of step.
    pub fn fail(&mut self, error: Error) -> Error {
        self.give_up(error, self.board().stage() + 1)
    }

    /// The same, for a rank that has not done its part in the present stage.
    pub(crate) fn abandon_stage(&mut self, error: Error) -> Error {
        self.give_up(error, self.board().stage())
    }

    fn give_up(&mut self, error: Error, doomed: u64) -> Error {
        deadlock::spread_from(self.board());
        self.slots.give_up();
        if self.spans_hosts() {
            self.board().doom(doomed);
            self.links.as_deref().inspect(|links| links.say_farewell());
        }
        self.failure.get_or_insert(error.clone());
        error
    }

    fn meet(&mut self) -> Result<()> {
        let board = Arc::clone(self.board());
        let wait = Wait { board: &board, call: &self.signature, cancelled: &self.cancelled, activity: &self.activity };
        let mut patience = None;
        // Ranks that were missing and gone a slice ago. Waiting that slice spares one that arrived and then exited.
        let mut gone = Vec::new();
        let completed = self.slots.meet(|missing| {
            gone.retain(|rank| missing.contains(rank));
            if !gone.is_empty() {
                return Err(if board.spans_hosts() {
                    wait.explain(missing)
                } else {
                    wait.error(describe_gone(&board, &gone))
                });
            }
            gone.extend(missing.iter().filter(|&&rank| board.is_gone(rank)));
            wait.go_on(patience.get_or_insert_with(|| Patience::new(self.timeout)), missing)
        })?;
        if completed { Ok(()) } else { Err(self.explain_failure()) }
    }

    fn wait(&self) -> Wait<'_> {
        Wait { board: self.board(), call: &self.signature, cancelled: &self.cancelled, activity: &self.activity }
    }

    /// To be called after each slice of waiting for the `missing` ranks.
    pub(crate) fn keep_waiting(&self, patience: &mut Patience, missing: &[usize]) -> Result<()> {
        self.wait().go_on(patience, missing)
    }

    /// For a round or a stage that another rank will never finish.
    pub(crate) fn explain_failure(&self) -> Error {
        self.wait().explain(&self.slots.missing())
    }
}

/// Cuts an overlong signature, keeping a digest so that a difference in the lost part still shows.
fn shorten(text: &mut String) {
    if text.len() > SIGNATURE_BYTES {
        let mut hasher = DefaultHasher::new();
        hasher.write(text.as_bytes());
        let ending = format!("... {:016x}", hasher.finish());
        text.truncate(text.floor_char_boundary(SIGNATURE_BYTES - ending.len()));
        text.push_str(&ending);
    }
}
