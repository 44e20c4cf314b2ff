//! One rank's end of a channel: the rounds that collectives are made of, and what happens when one fails.

use std::fmt::{self, Write};
use std::hash::{DefaultHasher, Hasher};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use crate::deadline::Deadline;
use crate::deadlock::{self, Activity};
use crate::net::{Links, Uninherited};
use crate::shm::{PeerSlots, SIGNATURE_BYTES, SLOT_BYTES, SharedHeader, Slots};
use crate::stream::Source;
use crate::wait::Wait;
use crate::{Call, Error, Result, last_seen};

pub struct Endpoint {
    slots: Slots,
    /// Of a leader among several hosts. Dropped after the slots, so that its closing frame says that this rank has
    /// left.
    pub links: Option<Uninherited<Links>>,
    pub bytes_sent: u64,
    pub cancelled: Arc<AtomicBool>,
    pub activity: Arc<Activity>,
    pub timeout: Duration,
    /// How many collectives have begun.
    pub sequence: u64,
    /// Describes the collective in progress.
    pub signature: String,
    /// Whether the ranks have yet to compare their signatures.
    pub must_compare: bool,
    failure: Option<Error>,
}

impl Endpoint {
    pub fn new(slots: Slots, activity: Arc<Activity>, timeout: Duration, links: Option<Uninherited<Links>>) -> Self {
        last_seen::register(&slots.header);
        let (cancelled, signature) = Default::default();
        Self {
            slots,
            links,
            bytes_sent: 0,
            cancelled,
            activity,
            timeout,
            sequence: 0,
            signature,
            must_compare: false,
            failure: None,
        }
    }

    pub fn header(&self) -> &Arc<SharedHeader> {
        &self.slots.header
    }

    pub fn rank(&self) -> usize {
        self.header().rank
    }

    pub fn size(&self) -> usize {
        self.header().size
    }

    /// All ranks but this one.
    pub fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        let own = self.rank();
        (0..self.size()).filter(move |&rank| rank != own)
    }

    pub fn count_sent_to_all(&mut self, bytes: usize) {
        self.bytes_sent += (bytes * (self.size() - 1)) as u64;
    }

    /// The last round's slots, and this rank's slot for the next.
    pub fn slots(&mut self) -> (PeerSlots<'_>, &mut [u8]) {
        self.slots.slots()
    }

    /// See [`Slots::own_pieces`].
    pub fn own_pieces(&mut self, piece_bytes: usize) -> impl Iterator<Item = &mut [u8]> {
        self.slots.own_pieces(piece_bytes)
    }

    /// Starts a collective. `arguments` must give all that decides its rounds, since agreeing on it keeps ranks in
    /// step.
    pub fn begin(&mut self, call: Call<'_>, arguments: fmt::Arguments<'_>) -> Result<()> {
        if let Some(failure) = &self.failure {
            return Err(Error::Broken(Box::new(failure.clone())));
        }
        let text = &mut self.signature;
        text.clear();
        let _infallible = match (call.about, arguments.as_str()) {
            ("", Some("")) => write!(text, "{} #{}", call.name, self.sequence),
            ("", _) => write!(text, "{} #{} ({arguments})", call.name, self.sequence),
            (about, Some("")) => write!(text, "{} #{} ({about})", call.name, self.sequence),
            (about, _) => write!(text, "{} #{} ({about}; {arguments})", call.name, self.sequence),
        };
        shorten(text);
        if let Some(deadlock) = deadlock::posted_on(&self.slots.header) {
            // This call would pair with the one that other ranks are about to fail in.
            return Err(self.fail(Error::Peer { call: self.signature.clone(), cause: deadlock.text }));
        }
        let text = &self.signature;
        self.slots.sign(text.as_bytes());
        self.sequence += 1;
        self.activity.set_calls_begun(self.sequence);
        self.must_compare = true;
        Ok(())
    }

    /// One round: hands this rank's slot to the others on its host, and waits for theirs. It also compares the
    /// signatures if that has yet to be done.
    pub fn round(&mut self) -> Result<()> {
        self.complete_round().map_err(|error| self.abandon_stage(error))?;
        if std::mem::take(&mut self.must_compare)
            && let Some(signatures) = self.slots.differing_signatures()
        {
            return Err(Error::disagreement(&signatures));
        }
        Ok(())
    }

    /// The `body` of each rank on this host, in rank order.
    pub fn gather_on_host(&mut self, body: &[u8]) -> Result<Vec<Vec<u8>>> {
        let (header, prefix) = (Arc::clone(self.header()), body.len().to_le_bytes());
        let mut source = Source::new([&prefix, body]);
        // For each rank, the bytes so far and the number still to come.
        let mut incoming: Vec<(Vec<u8>, Option<usize>)> = vec![Default::default(); header.local_ranks().len()];
        while incoming.iter().any(|(_, left)| *left != Some(0)) {
            source.copy_to(self.slots().1);
            self.round()?;
            let peer_slots = self.slots().0;
            for (&rank, (bytes, left)) in header.local_ranks().iter().zip(&mut incoming) {
                let slot = peer_slots.from(rank);
                let (wanted, start) = left.map_or_else(
                    || (bytemuck::pod_read_unaligned(&slot[..prefix.len()]), prefix.len()),
                    |left| (left, 0),
                );
                let here = wanted.min(SLOT_BYTES - start);
                bytes.extend_from_slice(&slot[start..start + here]);
                *left = Some(wanted - here);
            }
        }
        Ok(incoming.into_iter().map(|(bytes, _)| bytes).collect())
    }

    /// Gives up for good, and tells the other ranks at once. For errors that leave this rank out of step.
    pub fn fail(&mut self, error: Error) -> Error {
        self.give_up(error, self.header().stage() + 1)
    }

    /// The same, for a rank that has not done its part in the present stage.
    pub fn abandon_stage(&mut self, error: Error) -> Error {
        self.give_up(error, self.header().stage())
    }

    fn give_up(&mut self, error: Error, failed_stage: u64) -> Error {
        deadlock::spread_from(self.header());
        self.slots.give_up();
        self.header().fail_stage(failed_stage);
        self.links.as_deref().inspect(|links| links.close());
        self.failure.get_or_insert(error.clone());
        error
    }

    fn complete_round(&mut self) -> Result<()> {
        let header = Arc::clone(self.header());
        let wait =
            Wait { header: &header, call: &self.signature, cancelled: &self.cancelled, activity: &self.activity };
        let mut deadline = None;
        // Ranks that were missing and gone a slice ago. Waiting that slice spares one that arrived and then exited.
        let mut gone = Vec::new();
        let completed = self.slots.complete_round(|missing| {
            gone.retain(|rank| missing.contains(rank));
            if !gone.is_empty() {
                return Err(wait.explain(missing));
            }
            gone.extend(missing.iter().filter(|&&rank| header.is_gone(rank)));
            wait.go_on(deadline.get_or_insert_with(|| Deadline::new(self.timeout)), missing)
        })?;
        if completed { Ok(()) } else { Err(self.explain_failure()) }
    }

    fn wait(&self) -> Wait<'_> {
        Wait { header: self.header(), call: &self.signature, cancelled: &self.cancelled, activity: &self.activity }
    }

    /// To be called after each slice of waiting for the `missing` ranks.
    pub fn keep_waiting(&self, deadline: &mut Deadline, missing: &[usize]) -> Result<()> {
        self.wait().go_on(deadline, missing)
    }

    /// For a round or a stage that another rank will never finish.
    pub fn explain_failure(&self) -> Error {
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
