//! How the ranks of a host exchange bytes, in numbered *rounds*.
//!
//! Each rank has two *slots* of bytes. Before round `n` it fills its slot `n % 2`; after the round it may read that
//! slot of every rank. Nobody refills the slot before all have reached round `n + 1`, by which time they are done
//! reading it. In place of reading, each rank may rewrite a piece of the others' slots, which their owners then find
//! there after round `n + 1`.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use super::file::SharedFile;
use super::handshake::{arrive, has_arrived};
use super::header::{SharedHeader, now_ns};
use super::layout::{SLOT_BYTES, Signature, slots_offset};
use super::wake_signal::WakeSignal;
use crate::Result;
use crate::topology::Topology;

/// The one handle that takes part in rounds. Borrowing it keeps to the rule in the module's description.
pub struct Slots {
    pub header: Arc<SharedHeader>,
    round: u64,
    /// False from arriving at a round until it completes, and so for good after a failure.
    readable: bool,
}

/// Every rank's slot of the last round.
#[derive(Clone, Copy)]
pub struct PeerSlots<'a> {
    header: &'a SharedHeader,
    round: u64,
}

fn slot(header: &SharedHeader, rank: usize, round: u64) -> Range<usize> {
    let start = slots_offset(header.size) + (rank * 2 + round as usize % 2) * SLOT_BYTES;
    start..start + SLOT_BYTES
}

impl<'a> PeerSlots<'a> {
    /// What `rank` put in its slot.
    pub fn from(self, rank: usize) -> &'a [u8] {
        // SAFETY: its owner refills it only after this rank's next arrival, which needs the borrow of `Slots` back.
        unsafe { self.header.mapping.bytes(slot(self.header, rank, self.round)) }
    }
}

impl Slots {
    /// Joins the ranks that share `file`, as `rank`.
    pub fn open(file: SharedFile, rank: usize, topology: Topology, process: u64) -> Result<Self> {
        Ok(Self { header: Arc::new(SharedHeader::open(file, rank, topology, process)?), round: 0, readable: true })
    }

    /// The last round's slots, and this rank's slot for the next.
    pub fn slots(&mut self) -> (PeerSlots<'_>, &mut [u8]) {
        assert!(self.readable, "the last round did not complete");
        let header = &*self.header;
        // SAFETY: every rank has reached the last round, so none still reads this slot from the one before it.
        let own_slot = unsafe { header.mapping.bytes_mut(slot(header, header.rank, self.round + 1)) };
        (PeerSlots { header, round: self.round }, own_slot)
    }

    /// This rank's piece of each other rank's slot of the last round, in rank order and for writing. After the next
    /// round it is in the slot that its owner fills. If one rank takes its pieces of a round, none may read its
    /// [`PeerSlots`].
    pub fn own_pieces(&mut self, piece_bytes: usize) -> impl Iterator<Item = &mut [u8]> {
        assert!(self.readable && piece_bytes * self.header.size <= SLOT_BYTES, "there are no such pieces");
        let (header, round) = (&*self.header, self.round);
        (0..header.size).filter(|&rank| rank != header.rank).map(move |rank| {
            let start = slot(header, rank, round).start + header.rank * piece_bytes;
            // SAFETY: ranks with one signature all take pieces, which are disjoint. The slot's owner touches it only
            // after this rank's next arrival, which needs the borrow of `Slots` back.
            unsafe { header.mapping.bytes_mut(start..start + piece_bytes) }
        })
    }

    /// Describes the collective that begins with the next round, in at most `SIGNATURE_BYTES`.
    pub fn sign(&mut self, text: &[u8]) {
        self.signature(self.header.rank, self.round + 1).post(text, now_ns());
    }

    /// Every rank's signature for the last round, unless they are all the same.
    pub fn differing_signatures(&self) -> Option<Vec<String>> {
        let all = || (0..self.header.size).map(|rank| self.signature(rank, self.round));
        let own = self.signature(self.header.rank, self.round);
        all().any(|other| !other.words().eq(own.words())).then(|| all().map(Signature::text).collect())
    }

    fn signature(&self, rank: usize, round: u64) -> &Signature {
        &self.header.record(rank).signatures[round as usize % 2]
    }

    /// Arrives at the next round and waits for this host's ranks. `on_delay` is given the missing ones after each
    /// slice of waiting, and ends the wait by failing. Returns false if another rank gave up on the round.
    pub fn complete_round(&mut self, mut on_delay: impl FnMut(&[usize]) -> Result<()>) -> Result<bool> {
        self.round += 1;
        self.readable = false;
        let (header, round) = (&*self.header, self.round);
        let is_missing = |rank: &usize| !has_arrived(&header.record(*rank).arrived, round);
        let all_arrived = || !header.local_ranks().iter().any(is_missing);
        let failed = || (1..=round).contains(&header.group().failed_round.load(SeqCst));
        let settled = || all_arrived() || failed();

        arrive(&header.record(header.rank).arrived, round, &header.group().signal, all_arrived);
        if !WakeSignal::spin_for(settled) {
            loop {
                header.group().signal.sleep_unless(true, settled);
                let missing: Vec<usize> = header.local_ranks().iter().copied().filter(is_missing).collect();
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
        self.header
            .local_ranks()
            .iter()
            .copied()
            .filter(|&rank| !has_arrived(&self.header.record(rank).arrived, self.round))
            .collect()
    }

    /// Tells every rank that the round in progress, or else the next one, will never complete.
    pub fn give_up(&mut self) {
        let round = self.round + u64::from(self.readable);
        self.readable = false;
        self.header.record(self.header.rank).gave_up.store(1, SeqCst);
        let group = self.header.group();
        let earliest = |failed| (failed == 0 || round < failed).then_some(round);
        let _already_earlier = group.failed_round.try_update(SeqCst, SeqCst, earliest);
        group.signal.notify();
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        if !self.header.is_inherited() {
            self.header.record(self.header.rank).left.store(1, SeqCst);
            // Not left to closing the file, which segments can keep open for longer.
            self.header.file.let_go(self.header.rank);
        }
    }
}
