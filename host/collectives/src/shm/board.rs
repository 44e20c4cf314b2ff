//! The start of the shared file, where ranks meet in numbered *rounds*.
//!
//! Each rank has a *desk* of counters and two *slots* of bytes. Before round `n` it fills its slot `n % 2`; after the
//! round it may read that slot of every rank. Nobody refills the slot before all have reached round `n + 1`, by which
//! time they are done reading it. In place of reading, each rank may rewrite a piece of the others' slots, which their
//! owners then find there after round `n + 1`.
//!
//! Only the ranks of one host meet here. The desks of the others hold what has been heard of them.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use rustix::time::{ClockId, clock_gettime};

use super::arena::Arena;
use super::bell::Bell;
use super::file::SharedFile;
use super::handshake::{arrive, has_arrived};
use super::mapping::{Atomics, Mapping, PAGE};
use super::news::{DeskNews, GroupNews};
use super::ring;
use crate::Result;
use crate::topology::Topology;

/// The most that a rank hands over in one round. It is small enough that a slot is still in a cache when it is read.
pub const SLOT_BYTES: usize = 256 << 10;
/// The longest description of a collective.
pub const SIGNATURE_BYTES: usize = 240;

#[repr(C)]
pub(super) struct Header {
    bell: Bell,
    /// The earliest round that a rank gave up on, or 0.
    failed_round: AtomicU64,
    segment_bytes: AtomicU64,
    pub news: GroupNews,
}

#[repr(C, align(128))]
pub(super) struct Signature {
    posted_ns: AtomicU64,
    len: AtomicU64,
    text: [AtomicU64; SIGNATURE_BYTES / 8],
}

#[repr(C, align(128))]
pub(super) struct Desk {
    pub arrived: AtomicU64,
    /// Tells which desks, on different boards, belong to one process; 0 until the rank holds its lock.
    pub process: AtomicU64,
    pub gave_up: AtomicU64,
    pub left: AtomicU64,
    pub news: DeskNews,
    pub signatures: [Signature; 2],
    mail: Bell,
}

// SAFETY: atomic integers and padding.
unsafe impl Atomics for Header {}
// SAFETY: atomic integers and padding.
unsafe impl Atomics for Desk {}

/// A clock that all processes of a host share.
pub fn now_ns() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// What any thread may look at: the counters, and who is alive.
pub struct Board {
    pub(super) arena: Arena,
    pub(super) file: SharedFile,
    mapping: Mapping,
    pub rank: usize,
    pub size: usize,
    pub topology: Topology,
    /// This rank's host.
    pub host: usize,
}

impl Board {
    fn slots_offset(size: usize) -> usize {
        (size_of::<Header>() + size * size_of::<Desk>()).next_multiple_of(PAGE)
    }

    pub(super) fn rings_offset(size: usize) -> usize {
        Self::slots_offset(size) + size * 2 * SLOT_BYTES
    }

    /// The file's length before any segment.
    pub fn file_len(size: usize) -> u64 {
        (Self::rings_offset(size) + ring::region_bytes(size)) as u64
    }

    /// Takes the desk of `rank`.
    pub fn open(file: SharedFile, rank: usize, topology: Topology, process: u64) -> Result<Slots> {
        let (size, host) = (topology.size(), topology.host_of(rank));
        let mapping = Mapping::new(&file, 0, Self::rings_offset(size))?;
        file.hold(rank)?;
        let board = Self { arena: Arena::new(&file), file, mapping, rank, size, topology, host };
        board.desk(rank).process.store(process | 1, Release);
        Ok(Slots { board: Arc::new(board), round: 0, readable: true })
    }

    /// The ranks of this host, this one among them.
    pub fn neighbours(&self) -> &[usize] {
        self.topology.ranks_of(self.host)
    }

    pub fn is_neighbour(&self, rank: usize) -> bool {
        self.topology.host_of(rank) == self.host
    }

    /// The rank that speaks for this host.
    pub fn leader(&self) -> usize {
        self.topology.leader_of(self.host)
    }

    pub fn spans_hosts(&self) -> bool {
        self.topology.hosts() > 1
    }

    pub(super) fn header(&self) -> &Header {
        // SAFETY: nothing else lies at the start of the file.
        unsafe { self.mapping.atomics(0) }
    }

    pub(super) fn desk(&self, rank: usize) -> &Desk {
        assert!(rank < self.size);
        // SAFETY: the desks follow the header, and end before the slots.
        unsafe { self.mapping.atomics(size_of::<Header>() + rank * size_of::<Desk>()) }
    }

    /// Claims a range of the file that nobody has had before, and returns its offset.
    pub(super) fn claim(&self, len: u64) -> u64 {
        Self::file_len(self.size) + self.header().segment_bytes.fetch_add(len, Relaxed)
    }

    /// The bell that `rank` sleeps on while it waits for messages.
    pub fn mail_bell(&self, rank: usize) -> &Bell {
        &self.desk(rank).mail
    }

    pub fn is_inherited(&self) -> bool {
        self.file.is_inherited()
    }

    /// Whether `rank` has died, has left, or cannot be reached.
    pub fn is_gone(&self, rank: usize) -> bool {
        if self.is_neighbour(rank) {
            self.process_of(rank) != 0 && !self.file.is_held(rank)
        } else {
            self.has_left(rank) || self.is_lost(rank)
        }
    }

    /// Whether `rank` said goodbye, as a process that is killed cannot.
    pub fn has_left(&self, rank: usize) -> bool {
        self.desk(rank).left.load(SeqCst) != 0
    }

    pub fn process_of(&self, rank: usize) -> u64 {
        self.desk(rank).process.load(Acquire)
    }

    /// The ranks that left a round unfinished.
    pub fn quitters(&self) -> Vec<usize> {
        (0..self.size).filter(|&rank| self.has_given_up(rank)).collect()
    }

    pub fn has_given_up(&self, rank: usize) -> bool {
        self.desk(rank).gave_up.load(SeqCst) != 0
    }

    /// Whether `rank` is in a round, or a stage, that another has not reached.
    pub fn is_ahead(&self, rank: usize) -> bool {
        if self.spans_hosts() {
            let stage = self.stage_of(rank);
            return (0..self.size).any(|other| self.stage_of(other) < stage);
        }
        let round = self.desk(rank).arrived.load(Acquire);
        (0..self.size).any(|other| !has_arrived(&self.desk(other).arrived, round))
    }

    /// Whether another rank is in a round, or a stage, that this one has not reached.
    pub fn is_awaited(&self) -> bool {
        let progress =
            |rank| if self.spans_hosts() { self.stage_of(rank) } else { self.desk(rank).arrived.load(Acquire) };
        (0..self.size).any(|other| progress(other) > progress(self.rank))
    }

    /// The last collective that `rank` entered, and when. The text may be garbled if the rank is not at rest.
    pub fn last_signature(&self, rank: usize) -> (u64, String) {
        let [even, odd] = &self.desk(rank).signatures;
        let last = if even.posted_ns.load(Relaxed) > odd.posted_ns.load(Relaxed) { even } else { odd };
        let last = self.fresher_signature(rank).unwrap_or(last);
        (last.posted_ns.load(Relaxed), last.text())
    }
}

impl Signature {
    /// Keeps the first [`SIGNATURE_BYTES`] of `text`.
    pub fn post(&self, text: &[u8], posted_ns: u64) {
        for (word, bytes) in self.text.iter().zip(text.chunks(8)) {
            let mut padded = [0; 8];
            padded[..bytes.len()].copy_from_slice(bytes);
            word.store(u64::from_le_bytes(padded), Relaxed);
        }
        self.len.store(text.len().div_ceil(8) as u64, Relaxed);
        self.posted_ns.store(posted_ns, Relaxed);
    }

    fn words(&self) -> impl Iterator<Item = u64> {
        let len = self.len.load(Relaxed) as usize;
        self.text.iter().take(len).map(|word| word.load(Relaxed))
    }

    fn text(&self) -> String {
        let bytes: Vec<u8> = self.words().flat_map(u64::to_le_bytes).collect();
        String::from_utf8_lossy(&bytes).trim_end_matches('\0').to_owned()
    }
}

/// The one handle that takes part in rounds. Borrowing it keeps to the rule in the module's description.
pub struct Slots {
    pub board: Arc<Board>,
    round: u64,
    /// False from arriving at a round until it completes, and so for good after a failure.
    readable: bool,
}

/// Every rank's slot of the last round.
#[derive(Clone, Copy)]
pub struct Inbox<'a> {
    board: &'a Board,
    round: u64,
}

fn slot(board: &Board, rank: usize, round: u64) -> Range<usize> {
    let start = Board::slots_offset(board.size) + (rank * 2 + round as usize % 2) * SLOT_BYTES;
    start..start + SLOT_BYTES
}

impl<'a> Inbox<'a> {
    /// What `rank` put in its slot.
    pub fn from(self, rank: usize) -> &'a [u8] {
        // SAFETY: its owner refills it only after this rank's next arrival, which needs the borrow of `Slots` back.
        unsafe { self.board.mapping.bytes(slot(self.board, rank, self.round)) }
    }
}

impl Slots {
    /// The last round's slots, and this rank's slot for the next.
    pub fn boxes(&mut self) -> (Inbox<'_>, &mut [u8]) {
        assert!(self.readable, "the last round did not complete");
        let board = &*self.board;
        // SAFETY: every rank has reached the last round, so none still reads this slot from the one before it.
        let outbox = unsafe { board.mapping.bytes_mut(slot(board, board.rank, self.round + 1)) };
        (Inbox { board, round: self.round }, outbox)
    }

    /// This rank's piece of each other rank's slot of the last round, in rank order and for writing. After the next
    /// round it is in that rank's outbox again. If one rank takes its pieces of a round, none may read its [`Inbox`].
    pub fn own_pieces(&mut self, piece_bytes: usize) -> impl Iterator<Item = &mut [u8]> {
        assert!(self.readable && piece_bytes * self.board.size <= SLOT_BYTES, "there are no such pieces");
        let (board, round) = (&*self.board, self.round);
        (0..board.size).filter(|&rank| rank != board.rank).map(move |rank| {
            let start = slot(board, rank, round).start + board.rank * piece_bytes;
            // SAFETY: ranks with one signature all take pieces, which are disjoint. The slot's owner touches it only
            // after this rank's next arrival, which needs the borrow of `Slots` back.
            unsafe { board.mapping.bytes_mut(start..start + piece_bytes) }
        })
    }

    /// Describes the collective that begins with the next round, in at most [`SIGNATURE_BYTES`].
    pub fn sign(&mut self, text: &[u8]) {
        self.signature(self.board.rank, self.round + 1).post(text, now_ns());
    }

    /// Every rank's signature for the last round, unless they are all the same.
    pub fn differing_signatures(&self) -> Option<Vec<String>> {
        let all = || (0..self.board.size).map(|rank| self.signature(rank, self.round));
        let own = self.signature(self.board.rank, self.round);
        all().any(|other| !other.words().eq(own.words())).then(|| all().map(Signature::text).collect())
    }

    fn signature(&self, rank: usize, round: u64) -> &Signature {
        &self.board.desk(rank).signatures[round as usize % 2]
    }

    /// Arrives at the next round and waits for this host's ranks. `on_delay` is given the missing ones after each
    /// slice of waiting, and ends the wait by failing. Returns false if another rank gave up on the round.
    pub fn meet(&mut self, mut on_delay: impl FnMut(&[usize]) -> Result<()>) -> Result<bool> {
        self.round += 1;
        self.readable = false;
        let (board, round) = (&*self.board, self.round);
        let is_missing = |rank: &usize| !has_arrived(&board.desk(*rank).arrived, round);
        let all_arrived = || !board.neighbours().iter().any(is_missing);
        let failed = || (1..=round).contains(&board.header().failed_round.load(SeqCst));
        let settled = || all_arrived() || failed();

        arrive(&board.desk(board.rank).arrived, round, &board.header().bell, all_arrived);
        if !Bell::spin_for(settled) {
            loop {
                board.header().bell.sleep_unless(true, settled);
                let missing: Vec<usize> = board.neighbours().iter().copied().filter(is_missing).collect();
                if missing.is_empty() || failed() {
                    break;
                }
                on_delay(&missing)?;
            }
        }
        // A rank that gives up may free memory that this one has just read, so that is checked last.
        fence(SeqCst);
        self.readable = !failed();
        Ok(self.readable)
    }

    /// This host's ranks that have not arrived at the current round.
    pub fn missing(&self) -> Vec<usize> {
        self.board
            .neighbours()
            .iter()
            .copied()
            .filter(|&rank| !has_arrived(&self.board.desk(rank).arrived, self.round))
            .collect()
    }

    /// Tells every rank that the round in progress, or else the next one, will never complete.
    pub fn give_up(&mut self) {
        let round = self.round + u64::from(self.readable);
        self.readable = false;
        self.board.desk(self.board.rank).gave_up.store(1, SeqCst);
        let header = self.board.header();
        let earliest = |failed| (failed == 0 || round < failed).then_some(round);
        let _already_earlier = header.failed_round.try_update(SeqCst, SeqCst, earliest);
        header.bell.ring();
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        if !self.board.is_inherited() {
            self.board.desk(self.board.rank).left.store(1, SeqCst);
            // Not left to closing the file, which segments can keep open for longer.
            self.board.file.let_go(self.board.rank);
        }
    }
}
