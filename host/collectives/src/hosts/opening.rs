//! The exchange that begins a stage: every rank gets every rank's signature and message.
//!
//! Its course does not depend on what the ranks think they are doing, so ranks that disagree stay in step.

use crate::channel::disagreement;
use crate::net::{Kind, MAX_FRAME_BYTES, Receipt};
use crate::patience::Patience;
use crate::{Channel, Error, Result};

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

impl Channel {
    /// Enters a stage, and returns every rank's `message` if their signatures agree.
    pub(crate) fn open_stage(&mut self, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.board().enter_stage();
        let mut own = Vec::new();
        put(&mut own, self.signature.as_bytes());
        own.extend(message);
        let neighbours = self.gather_on_host(&own)?;
        let mut bundles = if self.is_leader() { self.swap_bundles(&neighbours)? } else { Vec::new() };
        if neighbours.len() > 1 {
            bundles = self.gather_on_host(&bundles)?.swap_remove(0);
        }
        let Some((signatures, messages)) = self.unbundle(&bundles) else {
            return Err(self.abandon_stage(Error::Internal("a message between hosts is garbled".into())));
        };
        if signatures.iter().any(|&signature| signature != self.signature.as_bytes()) {
            let claims: Vec<_> = signatures.into_iter().map(String::from_utf8_lossy).collect();
            return Err(disagreement("asked for", &claims));
        }
        Ok(messages)
    }

    /// Returns all hosts' bundles, in the order of the hosts.
    fn swap_bundles(&mut self, neighbours: &[Vec<u8>]) -> Result<Vec<u8>> {
        let mut own = Vec::new();
        for (seat, mut message) in neighbours.iter().map(Vec::as_slice).enumerate() {
            let signature = take(&mut message).unwrap_or_default();
            // An empty one stands for the leader's.
            put(&mut own, if seat > 0 && signature == self.signature.as_bytes() { &[] } else { signature });
            put(&mut own, message);
        }
        if own.len() > MAX_BUNDLE_BYTES {
            let text = format!("{}: one host's messages exceed {MAX_BUNDLE_BYTES} bytes", self.signature);
            return Err(self.abandon_stage(Error::Invalid(text)));
        }
        let (host, receipt, last) = (self.board().host, Receipt::new(), (own.len() - 1) / MAX_FRAME_BYTES);
        for (position, fragment) in own.chunks(MAX_FRAME_BYTES).enumerate() {
            let kind = if position == last { Kind::Opening } else { Kind::Fragment };
            self.send(self.board().topology.hosts_but(host), kind, fragment.to_vec(), &receipt);
        }

        let (mut bundles, mut patience) = (Vec::new(), Patience::new(self.timeout()));
        for other in 0..self.hosts() {
            if other == host {
                put(&mut bundles, &own);
            } else {
                put(&mut bundles, &self.receive_bundle(other, &mut patience)?);
            }
        }
        self.await_receipt(receipt)?;
        // As on one host, a rank that comes after another has given up gets an error and no result.
        if self.board().is_doomed() {
            return Err(self.abandon_stage(self.explain_failure()));
        }
        self.board().note_opened(&self.signature);
        Ok(bundles)
    }

    fn receive_bundle(&mut self, host: usize, patience: &mut Patience) -> Result<Vec<u8>> {
        let mut bundle = Vec::new();
        loop {
            let frame = self.receive(host, patience)?;
            bundle.extend(frame.payload);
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
        let topology = &self.board().topology;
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
