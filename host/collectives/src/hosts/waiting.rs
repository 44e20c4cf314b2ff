//! How a leader waits for the network.

use std::collections::VecDeque;
use std::sync::mpsc::RecvTimeoutError;
use std::time::{Duration, Instant};

use bucketline_kernels::Buffer;

use crate::deadline::Deadline;
use crate::endpoint::Endpoint;
use crate::interrupt::SLICE;
use crate::net::{Frame, Kind, Links, SendTracker};
use crate::{Error, Result};

/// The trackers of the last ticks. Waiting for older ones bounds what a leader has queued.
pub(super) struct Window {
    trackers: VecDeque<SendTracker>,
    /// Other hosts take a tick's frames this many ticks later. To wait for them any sooner could deadlock.
    lag: usize,
    looked_up: Instant,
}

impl Window {
    pub fn new(lag: usize) -> Self {
        Self { trackers: VecDeque::new(), lag, looked_up: Instant::now() }
    }

    pub fn end_tick(&mut self, end: &mut Endpoint, tracker: SendTracker) -> Result<()> {
        // A long transfer may never wait a whole slice, and must still end at an interrupt.
        if self.looked_up.elapsed() > SLICE {
            self.looked_up = Instant::now();
            end.keep_waiting(&mut Deadline::new(Duration::MAX), &[]).map_err(|error| end.abandon_stage(error))?;
        }
        self.trackers.push_back(tracker);
        let due = self.trackers.len().saturating_sub(self.lag + 1);
        self.trackers.drain(..due).try_for_each(|tracker| end.await_sent(tracker))
    }

    /// A collective ends only once its frames are with the kernel, since the process may exit right after it.
    pub fn close(self, end: &mut Endpoint) -> Result<()> {
        self.trackers.into_iter().try_for_each(|tracker| end.await_sent(tracker))
    }
}

impl Endpoint {
    pub(super) fn is_leader(&self) -> bool {
        self.links.is_some()
    }

    fn links(&self) -> &Links {
        self.links.as_ref().expect("only a leader uses the network")
    }

    /// Returns the bytes that this makes on the network.
    pub(super) fn send(
        &self,
        hosts: impl Iterator<Item = usize>,
        kind: Kind,
        bytes: &[u8],
        tracker: &SendTracker,
    ) -> u64 {
        self.links().send(hosts, kind, bytes, tracker)
    }

    pub(super) fn await_sent(&mut self, mut tracker: SendTracker) -> Result<()> {
        let mut deadline = Deadline::new(self.timeout);
        while !tracker.wait() {
            let topology = &self.header().topology;
            let leaders: Vec<_> = topology.hosts_but(self.header().host).map(|host| topology.leader_of(host)).collect();
            self.keep_waiting(&mut deadline, &leaders).map_err(|error| self.abandon_stage(error))?;
        }
        Ok(())
    }

    /// The next frame from `host`, which must belong to this stage.
    pub(super) fn receive(&mut self, host: usize, deadline: &mut Deadline) -> Result<Frame> {
        let outcome = loop {
            match self.links().receive(host) {
                Ok(frame) if frame.header.stage == self.header().stage() as u32 => break Ok(frame),
                Ok(_) => break Err(self.out_of_step(host)),
                Err(RecvTimeoutError::Disconnected) => break Err(self.explain_failure()),
                Err(RecvTimeoutError::Timeout) => {
                    if let Err(error) = self.keep_waiting(deadline, &[self.header().topology.leader_of(host)]) {
                        break Err(error);
                    }
                }
            }
        };
        outcome.map_err(|error| self.abandon_stage(error))
    }

    pub(super) fn receive_piece(&mut self, host: usize, len: usize) -> Result<Buffer> {
        let frame = self.receive(host, &mut Deadline::new(self.timeout))?;
        if (frame.header.kind, frame.payload.len()) != (Kind::Piece, len) {
            return Err(self.abandon_stage(self.out_of_step(host)));
        }
        Ok(frame.payload)
    }

    pub(super) fn out_of_step(&self, host: usize) -> Error {
        let leader = self.header().topology.leader_of(host);
        Error::Internal(format!("{}: rank {leader} sent something that does not belong here", self.signature))
    }
}
