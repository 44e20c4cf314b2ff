//! Moves bytes between hosts. Each byte crosses to a host once, however many ranks there want it.
//!
//! In a *wave*, every rank fills its slot once. Its leader sends that on, and hands out what other hosts sent.

use std::ops::Range;
use std::sync::Arc;

use super::opening::OPENING_BYTES;
use super::waiting::Window;
use crate::Result;
use crate::chunks::{longest_pair, piece_bytes};
use crate::endpoint::Endpoint;
use crate::net::{Kind, SendTracker};
use crate::shm::{SLOT_BYTES, SharedHeader};
use crate::stream::{Sink, Source};

/// The waves that are under way at once.
const LAG: usize = 8;

/// Who sends how many bytes to whom.
#[derive(Clone, Copy)]
pub enum Route<'a> {
    /// Each rank sends its length to all others.
    ToAll(&'a [usize]),
    /// One rank sends to all others. The hosts pass that on in a chain, so that each sends it once.
    FromRoot { root: usize, len: usize },
    /// Each rank sends each other one as many bytes as this gives for the two.
    Pairs(&'a dyn Fn(usize, usize) -> usize),
}

/// Part of a slot, and the rank that it is for, unless it is for all.
struct Cut {
    to: Option<usize>,
    range: Range<usize>,
}

impl Route<'_> {
    fn longest(self, size: usize) -> usize {
        match self {
            Self::ToAll(lengths) => lengths.iter().copied().max().unwrap_or(0),
            Self::FromRoot { len, .. } => len,
            Self::Pairs(length) => longest_pair(size, length),
        }
    }

    /// How many bytes of a stream one wave carries.
    fn step(self, size: usize) -> usize {
        if matches!(self, Self::Pairs(_)) { piece_bytes(size) } else { SLOT_BYTES }
    }

    /// What `from` has in its slot for the ranks of `host`.
    fn cuts(self, header: &SharedHeader, wave: usize, from: usize, host: usize) -> Vec<Cut> {
        let step = self.step(header.size);
        let cut = |to: Option<usize>, len: usize| {
            let (start, here) = (to.unwrap_or(0) * step, len.saturating_sub(wave * step).min(step));
            (here > 0).then_some(Cut { to, range: start..start + here })
        };
        match self {
            Self::ToAll(lengths) => Vec::from_iter(cut(None, lengths[from])),
            Self::FromRoot { root, len } => Vec::from_iter(cut(None, if from == root { len } else { 0 })),
            Self::Pairs(length) => {
                let others = header.topology.ranks_of(host).iter().filter(|&&to| to != from);
                others.filter_map(|&to| cut(Some(to), length(from, to))).collect()
            }
        }
    }

    /// The host that the bytes of `from` come from, and the one that they go on to.
    fn hops(self, header: &SharedHeader, from: usize) -> (usize, Option<usize>) {
        let (origin, hosts) = (header.topology.host_of(from), header.topology.hosts());
        let next = Some((header.host + 1) % hosts).filter(|&next| next != origin);
        if matches!(self, Self::FromRoot { .. }) { ((header.host + hosts - 1) % hosts, next) } else { (origin, None) }
    }
}

impl Endpoint {
    /// A whole stage that sends `source` to all other ranks, by a `route` that is not [`Route::Pairs`]. There is a sink
    /// for each rank, and this rank's own is ignored.
    pub(super) fn spread(&mut self, route: Route<'_>, mut source: Source<'_>, sinks: &mut [Sink<'_>]) -> Result<()> {
        let total = if let Route::ToAll(lengths) = route { lengths.iter().sum() } else { route.longest(self.size()) };
        if total > OPENING_BYTES {
            self.open_stage(&[])?;
            return self.relay(route, &mut [source], sinks);
        }
        let mut own = vec![0; source.len()];
        source.copy_to(&mut own);
        let (rank, messages) = (self.rank(), self.open_stage(&own)?);
        self.count_sent_to_all(own.len());
        messages.iter().enumerate().filter(|&(from, _)| from != rank).for_each(|(from, bytes)| sinks[from].fill(bytes));
        Ok(())
    }

    /// The rest of a stage whose opening has settled `route`. There is one source, or with [`Route::Pairs`] one for
    /// each rank.
    pub(super) fn relay(&mut self, route: Route<'_>, sources: &mut [Source<'_>], sinks: &mut [Sink<'_>]) -> Result<()> {
        let waves = route.longest(self.size()).div_ceil(route.step(self.size()));
        let lag = LAG.min(waves);
        let mut window = Window::new(lag);
        for tick in 0..waves + lag {
            let tracker = SendTracker::new();
            if tick < waves {
                self.send_wave(route, tick, sources, sinks, &tracker)?;
            }
            if let Some(wave) = tick.checked_sub(lag) {
                self.take_wave(route, wave, sinks, &tracker)?;
            }
            window.end_tick(self, tracker)?;
        }
        window.close(self)
    }

    fn send_wave(
        &mut self,
        route: Route<'_>,
        wave: usize,
        sources: &mut [Source<'_>],
        sinks: &mut [Sink<'_>],
        tracker: &SendTracker,
    ) -> Result<()> {
        let (header, step) = (Arc::clone(self.header()), route.step(self.size()));
        let is_pairs = sources.len() > 1;
        for (to, source) in sources.iter_mut().enumerate().filter(|&(to, _)| !is_pairs || to != header.rank) {
            self.bytes_sent += source.len().min(step) as u64 * u64::from(header.local_ranks().len() > 1);
            source.copy_to(&mut self.slots().1[to * step..][..step]);
        }
        self.round()?;
        for &from in header.local_ranks() {
            let slot = self.slots().0.from(from);
            let cuts = |host| route.cuts(&header, wave, from, host).into_iter();
            for cut in cuts(header.host).filter(|cut| from != header.rank && cut.to.is_none_or(|to| to == header.rank))
            {
                sinks[from].fill(&slot[cut.range]);
            }
            if header.rank != header.leader() {
                continue;
            }
            let frame = |host| cuts(host).map(|cut| &slot[cut.range]).collect::<Vec<_>>().concat();
            let others = header.topology.hosts_but(header.host);
            let frames: Vec<(Vec<usize>, Vec<u8>)> = match route {
                Route::ToAll(_) => vec![(others.collect(), frame(header.host))],
                Route::FromRoot { .. } => {
                    vec![(Vec::from_iter(route.hops(&header, from).1), frame(header.host))]
                }
                Route::Pairs(_) => others.map(|host| (vec![host], frame(host))).collect(),
            };
            for (hosts, frame) in frames.into_iter().filter(|(_, frame)| !frame.is_empty()) {
                self.bytes_sent += self.send(hosts.into_iter(), Kind::Piece, &frame, tracker);
            }
        }
        Ok(())
    }

    fn take_wave(
        &mut self,
        route: Route<'_>,
        wave: usize,
        sinks: &mut [Sink<'_>],
        tracker: &SendTracker,
    ) -> Result<()> {
        let header = Arc::clone(self.header());
        for from in (0..header.size).filter(|&from| !header.is_local(from)) {
            let cuts = route.cuts(&header, wave, from, header.host);
            let len = cuts.iter().map(|cut| cut.range.len()).sum();
            if len == 0 {
                continue;
            }
            let mut keep_own = |mut frame: &[u8]| {
                for cut in &cuts {
                    let (bytes, rest) = frame.split_at(cut.range.len());
                    frame = rest;
                    if cut.to.is_none_or(|to| to == header.rank) {
                        sinks[from].fill(bytes);
                    }
                }
            };
            if !self.is_leader() {
                self.round()?;
                keep_own(self.slots().0.from(header.leader()));
                continue;
            }
            let (before, after) = route.hops(&header, from);
            let frame = self.receive_piece(before, len)?;
            keep_own(&frame);
            let has_followers = header.local_ranks().len() > 1;
            if has_followers {
                self.slots().1[..len].copy_from_slice(&frame);
                self.bytes_sent += len as u64;
            }
            self.bytes_sent += self.send(after.into_iter(), Kind::Piece, &frame, tracker);
            if has_followers {
                self.round()?;
            }
        }
        Ok(())
    }
}
