//! Point-to-point messages with tags. They have a thread of their own, so they never wait behind a collective.

mod engine;
mod link;
mod request;
mod wire;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Sender, channel};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

use self::engine::Engine;
pub use self::request::Payload;
use self::request::{Direction, Request};
use self::wire::Wire;
use crate::error::failed_to;
use crate::interrupt::SLICE;
use crate::lane::refuse_if_inherited;
use crate::net::{Switchboard, Uninherited};
use crate::patience::Patience;
use crate::pending::{contain, promise};
use crate::shm::{Board, open_rings};
use crate::whereabouts::describe_late;
use crate::{Channel, ChannelQueue, Error, Pending, Result};

/// A send or a receive in progress.
pub struct Transfer {
    /// Resolves to the other rank.
    pub pending: Pending<usize>,
    direction: Direction,
    tag: i64,
    withdrawn: Arc<AtomicBool>,
    board: Arc<Board>,
    timeout: Duration,
}

impl Transfer {
    /// Waits for the end, for `timeout` or else the group's. The clock starts here, so a receive may be posted long
    /// before it is needed. A transfer that times out or is interrupted before it has begun is withdrawn.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<()> {
        let mut patience = Patience::new(timeout.unwrap_or(self.timeout));
        while !self.pending.wait(SLICE)? {
            let outcome = patience.check(&self.direction.describe(self.tag), |within| match self.direction {
                Direction::To(peer) => describe_late(&self.board, &[peer], &format!("receive it {within}")),
                Direction::From(Some(peer)) => describe_late(&self.board, &[peer], &format!("send it {within}")),
                Direction::From(None) => format!("no rank sent it {within}"),
            });
            outcome.inspect_err(|_| self.withdrawn.store(true, Ordering::Relaxed))?;
        }
        Ok(())
    }
}

enum Thread {
    Unstarted,
    /// With a result that comes when the thread ends.
    Running(Sender<Request>, Pending<()>),
    Stopped,
}

/// Sends and receives. Messages between two ranks with one tag arrive in the order they were sent.
pub struct Mailbox {
    board: Arc<Board>,
    timeout: Mutex<Duration>,
    thread: Mutex<Thread>,
    stop: Arc<AtomicBool>,
    /// Among several hosts, until the mailbox is closed.
    switchboard: Mutex<Option<Uninherited<Switchboard>>>,
}

impl Mailbox {
    /// Wraps `channel` in a lane, and returns that with the channel's one mailbox.
    pub fn beside(mut channel: Channel) -> (ChannelQueue, Self) {
        let (board, timeout) = (Arc::clone(channel.end.board()), Mutex::new(channel.timeout()));
        let (thread, switchboard) = (Mutex::new(Thread::Unstarted), Mutex::new(channel.switchboard.take()));
        (ChannelQueue::new(channel), Self { board, timeout, thread, stop: Arc::default(), switchboard })
    }

    /// Starts sending to `peer`. It ends once `payload` is no longer needed, which may be before it is received.
    pub fn send(&self, peer: usize, tag: i64, payload: Box<dyn Payload>) -> Result<Transfer> {
        self.post(Direction::To(peer), tag, payload)
    }

    /// Starts receiving from `peer`, or from any rank. The message must have `payload`'s type and length.
    pub fn receive(&self, peer: Option<usize>, tag: i64, payload: Box<dyn Payload>) -> Result<Transfer> {
        self.post(Direction::From(peer), tag, payload)
    }

    /// Replaces the time that later transfers wait for another rank.
    pub fn set_timeout(&self, timeout: Duration) {
        *self.timeout.lock() = timeout;
    }

    /// Refuses new transfers. Sends in progress get `grace` to finish; receives end with [`Error::Closed`].
    pub fn close(&self, grace: Duration) {
        if self.board.is_inherited() {
            return;
        }
        let thread = std::mem::replace(&mut *self.thread.lock(), Thread::Stopped);
        if let Thread::Running(requests, ended) = thread {
            drop(requests);
            self.board.mail_bell(self.board.rank).ring();
            // An interrupt only cuts the grace short.
            let _ = ended.wait(grace);
            self.stop.store(true, Ordering::Relaxed);
        }
        *self.switchboard.lock() = None;
    }

    fn post(&self, direction: Direction, tag: i64, payload: Box<dyn Payload>) -> Result<Transfer> {
        refuse_if_inherited(&self.board)?;
        let (board, size) = (Arc::clone(&self.board), self.board.size);
        if matches!(direction, Direction::To(peer) | Direction::From(Some(peer)) if peer >= size) {
            return Err(Error::Invalid(format!("{}: the group has only {size} ranks", direction.describe(tag))));
        }
        let mut thread = self.thread.lock();
        if matches!(*thread, Thread::Unstarted) {
            *thread = self.start()?;
        }
        let Thread::Running(requests, _) = &*thread else { return Err(Error::Closed) };
        let ((promise, pending), withdrawn) = (promise(), Arc::<AtomicBool>::default());
        let request = Request { direction, tag, payload, promise, withdrawn: Arc::clone(&withdrawn) };
        requests.send(request).map_err(|_| Error::Closed)?;
        board.mail_bell(board.rank).ring();
        Ok(Transfer { pending, direction, tag, withdrawn, board, timeout: *self.timeout.lock() })
    }

    fn start(&self) -> Result<Thread> {
        let ((sender, requests), (promise, ended)) = (channel(), promise());
        let switchboard = self.switchboard.lock();
        let wire = |(peer, (writer, reader))| match &*switchboard {
            Some(switchboard) if !self.board.is_neighbour(peer) => Wire::Network(switchboard.pipe(peer)),
            _ => Wire::Shared(writer, reader),
        };
        let wires = open_rings(&self.board)?.into_iter().enumerate().map(wire).collect();
        let (engine, stop) = (Engine::new(Arc::clone(&self.board), wires, requests), Arc::clone(&self.stop));
        let run = move || promise.keep(contain(|| engine.run(&stop)));
        thread::Builder::new()
            .name("bucketline-mail".into())
            .spawn(run)
            .map_err(failed_to("start the thread for messages"))?;
        Ok(Thread::Running(sender, ended))
    }
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        self.close(Duration::ZERO);
    }
}
