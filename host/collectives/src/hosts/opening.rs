//! The exchange that begins a stage: every rank gets every rank's signature and message.
//!
//! Its course does not depend on what the ranks think they are doing, so ranks that disagree stay in step.

use crate::deadline::Deadline;
use crate::endpoint::Endpoint;
use crate::net::{Kind, MAX_FRAME_BYTES, SendTracker};
use crate::{Error, Result};

/// Up to this many bytes from all ranks together go in the opening itself, which saves crossing the network again.
pub const OPENING_BYTES: usize = 64 << 10;
/// The most that the messages of one host's ranks may come to.
const MAX_BUNDLE_BYTES: usize = 1 << 30;

/// A *bundle* is a run of these: for each rank of a host, its signature and then its message.
fn put(bundle: &mut Vec<u8>, field: &[u8]) {
    bundle.extend((field.len() as u32).to_le_bytes());
    bundle.extend(field);
}

fn take<'a>(bundle: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (len, rest) = bundle.split_first_chunk()?;
    let (field, rest) = rest.split_at_checked(u32::from_le_bytes(*len) as usize)?;
    *bundle = rest;
    Some(field)
}

impl Endpoint {
    /// Enters a stage, and returns every rank's `message` if their signatures agree.
    pub(super) fn open_stage(&mut self, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.open_stage_with_details(message, message.len())
    }

    /// The same, except that only the host of rank 0 gets more than the first `for_all` bytes of `message`.
    pub(super) fn open_stage_with_details(&mut self, message: &[u8], for_all: usize) -> Result<Vec<Vec<u8>>> {
        self.header().enter_stage();
        // They are compared below, between all hosts at once.
        self.must_compare = false;
        let mut own = Vec::new();
        put(&mut own, self.signature.as_bytes());
        put(&mut own, &message[..for_all]);
        own.extend(&message[for_all..]);
        let local_ranks = self.gather_on_host(&own)?;
        let mut bundles = if self.is_leader() { self.swap_bundles(&local_ranks)? } else { Vec::new() };
        if local_ranks.len() > 1 {
            bundles = self.gather_on_host(&bundles)?.swap_remove(0);
        }
        let Some((signatures, messages)) = self.unbundle(&bundles) else {
            return Err(self.abandon_stage(Error::Internal("a message between hosts is garbled".into())));
        };
        if signatures.iter().any(|&signature| signature != self.signature.as_bytes()) {
            let claims: Vec<_> = signatures.into_iter().map(String::from_utf8_lossy).collect();
            return Err(Error::disagreement(&claims));
        }
        Ok(messages)
    }

    fn bundle(&mut self, local_ranks: &[Vec<u8>], with_details: bool) -> Result<Vec<u8>> {
        let mut bundle = Vec::new();
        for (position, mut rest) in local_ranks.iter().map(Vec::as_slice).enumerate() {
            let [signature, message] = [(); 2].map(|()| take(&mut rest).unwrap_or_default());
            let details = if with_details { rest } else { &[] };
            // An empty one stands for the leader's.
            put(&mut bundle, if position > 0 && signature == self.signature.as_bytes() { &[] } else { signature });
            bundle.extend(((message.len() + details.len()) as u32).to_le_bytes());
            bundle.extend(message);
            bundle.extend(details);
        }
        if bundle.len() > MAX_BUNDLE_BYTES {
            let text = format!("{}: one host's messages exceed {MAX_BUNDLE_BYTES} bytes", self.signature);
            return Err(self.abandon_stage(Error::Invalid(text)));
        }
        Ok(bundle)
    }

    fn send_bundle(&self, hosts: impl Iterator<Item = usize> + Clone, bundle: &[u8], tracker: &SendTracker) {
        let last = (bundle.len() - 1) / MAX_FRAME_BYTES;
        for (position, fragment) in bundle.chunks(MAX_FRAME_BYTES).enumerate() {
            let kind = if position == last { Kind::Opening } else { Kind::Fragment };
            self.send(hosts.clone(), kind, fragment, tracker);
        }
    }

    /// Returns all hosts' bundles, in the order of the hosts.
    fn swap_bundles(&mut self, local_ranks: &[Vec<u8>]) -> Result<Vec<u8>> {
        let (host, tracker) = (self.header().host, SendTracker::new());
        let (brief, detailed) = (self.bundle(local_ranks, false)?, self.bundle(local_ranks, true)?);
        if host != 0 {
            self.send_bundle(0..1, &detailed, &tracker);
        }
        self.send_bundle((1..self.header().topology.hosts()).filter(|&other| other != host), &brief, &tracker);
        let own = if host == 0 { detailed } else { brief };

        let (mut bundles, mut deadline) = (Vec::new(), Deadline::new(self.timeout));
        for other in 0..self.header().topology.hosts() {
            if other == host {
                put(&mut bundles, &own);
            } else {
                put(&mut bundles, &self.receive_bundle(other, &mut deadline)?);
            }
        }
        self.await_sent(tracker)?;
        // As on one host, a rank that comes after another has given up gets an error and no result.
        if self.header().has_stage_failed() {
            return Err(self.abandon_stage(self.explain_failure()));
        }
        self.header().record_opened(&self.signature);
        Ok(bundles)
    }

    fn receive_bundle(&mut self, host: usize, deadline: &mut Deadline) -> Result<Vec<u8>> {
        let mut bundle = Vec::new();
        loop {
            let frame = self.receive(host, deadline)?;
            bundle.extend_from_slice(&frame.payload);
            match frame.header.kind {
                Kind::Opening => return Ok(bundle),
                Kind::Fragment if bundle.len() < MAX_BUNDLE_BYTES => {}
                _ => return Err(self.abandon_stage(self.out_of_step(host))),
            }
        }
    }

    /// Each rank's signature and message.
    #[allow(clippy::type_complexity)]
    fn unbundle<'a>(&self, mut bundles: &'a [u8]) -> Option<(Vec<&'a [u8]>, Vec<Vec<u8>>)> {
        let topology = &self.header().topology;
        let (mut signatures, mut messages) = (vec![&[][..]; self.size()], vec![Vec::new(); self.size()]);
        for host in 0..topology.hosts() {
            let mut bundle = take(&mut bundles)?;
            for &rank in topology.ranks_of(host) {
                let signature = take(&mut bundle)?;
                signatures[rank] = if signature.is_empty() { signatures[topology.leader_of(host)] } else { signature };
                messages[rank] = take(&mut bundle)?.to_vec();
            }
        }
        Some((signatures, messages))
    }
}
