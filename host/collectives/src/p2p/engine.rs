//! The thread that moves messages and matches them with receives.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, TryRecvError};

use bucketline_core::name_ranks;

use super::link::{Early, Link};
use super::request::{Direction, Request};
use super::wire::Wire;
use crate::Error;
use crate::last_seen::describe_gone;
use crate::shm::SharedHeader;

pub struct Engine {
    header: Arc<SharedHeader>,
    requests: Receiver<Request>,
    links: Vec<Link>,
    /// Receives that no message has matched yet, oldest first.
    posted: Vec<Request>,
    early: Vec<Early>,
    closed: bool,
}

fn listens_to(request: &Request, peer: usize) -> bool {
    matches!(request.direction, Direction::From(from) if from.is_none_or(|from| from == peer))
}

fn claim(posted: &mut Vec<Request>, peer: usize, tag: i64) -> Option<Request> {
    let position = posted.iter().position(|request| request.tag == tag && listens_to(request, peer))?;
    Some(posted.remove(position))
}

impl Engine {
    pub fn new(header: Arc<SharedHeader>, wires: Vec<Wire>, requests: Receiver<Request>) -> Self {
        let links = wires.into_iter().enumerate().map(|(peer, wire)| Link::new(peer, wire)).collect();
        Self { header, requests, links, posted: Vec::new(), early: Vec::new(), closed: false }
    }

    /// Runs until no more requests can come and the sends are done, or until `stop`.
    pub fn run(mut self, stop: &AtomicBool) {
        let header = Arc::clone(&self.header);
        while !stop.load(Ordering::Relaxed) && self.has_a_purpose() {
            if self.advance() {
                continue;
            }
            let waiting = !self.posted.is_empty() || self.links.iter().any(Link::is_busy);
            if waiting {
                self.give_up_on_the_gone();
            }
            // With nothing in progress there is no rank to watch, so the thread need not wake by itself.
            header.message_signal(header.rank).sleep_unless(waiting, || self.advance());
        }
    }

    fn has_a_purpose(&self) -> bool {
        !self.closed || self.links.iter().any(|link| !link.sends.is_empty())
    }

    /// Does what can be done now, and says whether that was anything.
    fn advance(&mut self) -> bool {
        let mut moved = self.accept_requests();
        let (posted, early) = (&mut self.posted, &mut self.early);
        for (peer, link) in self.links.iter_mut().enumerate() {
            // A ring is left to fill while nobody listens to it, which holds a hasty sender back.
            let wanted = posted.iter().any(|request| listens_to(request, peer));
            let opened = wanted && link.open_next(|tag| claim(posted, peer, tag));
            let pulled = link.pull(|message| match claim(posted, peer, message.envelope.tag) {
                Some(request) => message.deliver(request),
                None => early.push(message),
            });
            if link.push() || opened || pulled {
                self.header.message_signal(peer).notify();
                moved = true;
            }
        }
        moved
    }

    fn accept_requests(&mut self) -> bool {
        let receives = self.posted.extract_if(.., |request| request.is_withdrawn());
        for request in receives.chain(self.links.iter_mut().filter_map(Link::take_withdrawn)) {
            let call = request.direction.describe(request.tag);
            request
                .promise
                .resolve(Err(Error::Invalid(format!("{call} was withdrawn after a timeout or an interrupt"))));
        }
        match self.requests.try_recv() {
            Ok(request @ Request { direction: Direction::To(peer), .. }) => self.links[peer].sends.push_back(request),
            Ok(request) => {
                let matches = |early: &Early| early.envelope.tag == request.tag && listens_to(&request, early.peer);
                match self.early.iter().position(matches) {
                    Some(position) => self.early.remove(position).deliver(request),
                    None => self.posted.push(request),
                }
            }
            Err(TryRecvError::Disconnected) => return !std::mem::replace(&mut self.closed, true),
            Err(TryRecvError::Empty) => return false,
        }
        true
    }

    fn give_up_on_the_gone(&mut self) {
        for (peer, link) in self.links.iter_mut().enumerate() {
            if self.posted.iter().any(|request| listens_to(request, peer)) {
                link.wire.watch_for_exit();
            }
        }
        let is_gone = |&rank: &usize| self.links[rank].wire.is_dead(&self.header, rank);
        let gone: Vec<usize> = (0..self.header.size).filter(is_gone).collect();
        // What a rank sent before it left still counts.
        if gone.is_empty() || self.advance() {
            return;
        }
        let fail = |request: Request, ranks: &[usize]| {
            let call = request.direction.describe(request.tag);
            let cause = if ranks.iter().any(|&rank| self.header.is_gone(rank)) {
                describe_gone(&self.header, ranks)
            } else {
                format!("{} died, left the group or cannot be reached", name_ranks(ranks))
            };
            request.promise.resolve(Err(Error::Peer { call, cause }));
        };
        for &peer in &gone {
            let receives = self.posted.extract_if(.., |request| request.direction == Direction::From(Some(peer)));
            self.links[peer].abandon().chain(receives).for_each(|request| fail(request, &[peer]));
        }
        // A rank that finished and left is no reason to stop listening to the others.
        let is_lost = |&rank: &usize| self.header.is_gone(rank) && !self.header.has_left(rank);
        if gone.len() + 1 == self.header.size || gone.iter().any(is_lost) {
            let from_any = self.posted.extract_if(.., |request| request.direction == Direction::From(None));
            from_any.for_each(|request| fail(request, &gone));
        }
    }
}
