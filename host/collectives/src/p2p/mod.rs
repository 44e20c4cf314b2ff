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
use crate::deadline::Deadline;
use crate::error::failed_to;
use crate::interrupt::SLICE;
use crate::last_seen::describe_late;
use crate::net::{Connector, Uninherited};
use crate::pending::{contain, promise};
use crate::queue::refuse_if_inherited;
use crate::shm::{SharedHeader, open_rings};
use crate::wait_clock::Waiting;
use crate::{Channel, ChannelQueue, Error, Pending, Result};

/// A send or a receive in progress.
pub struct Transfer {
    /// Resolves to the other rank.
    pub pending: Pending<usize>,
    direction: Direction,
    tag: i64,
    withdrawn: Arc<AtomicBool>,
    header: Arc<SharedHeader>,
    timeout: Duration,
}

impl Transfer {
    /// Waits for the end, for `timeout` or else the group's. The clock starts here, so a receive may be posted long
    /// before it is needed. A transfer that times out or is interrupted before it has begun is withdrawn.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<()> {
        let (_waiting, mut deadline) = (Waiting::begin(), Deadline::new(timeout.unwrap_or(self.timeout)));
        while !self.pending.wait(SLICE)? {
            let outcome = deadline.check(&self.direction.describe(self.tag), |within| match self.direction {
                Direction::To(peer) => describe_late(&self.header, &[peer], &format!("receive it {within}")),
                Direction::From(Some(peer)) => describe_late(&self.header, &[peer], &format!("send it {within}")),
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
pub struct PointToPoint {
    header: Arc<SharedHeader>,
    timeout: Mutex<Duration>,
    thread: Mutex<Thread>,
    stop: Arc<AtomicBool>,
    /// Among several hosts, until this is closed.
    connector: Mutex<Option<Uninherited<Connector>>>,
}

impl PointToPoint {
    /// Wraps `channel` in a queue, and returns that with the channel's one way to send point-to-point messages.
    pub fn beside(mut channel: Channel) -> (ChannelQueue, Self) {
        let (header, timeout) = (Arc::clone(channel.end.header()), Mutex::new(channel.timeout()));
        let (thread, connector) = (Mutex::new(Thread::Unstarted), Mutex::new(channel.connector.take()));
        (ChannelQueue::new(channel), Self { header, timeout, thread, stop: Arc::default(), connector })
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
        if self.header.is_inherited() {
            return;
        }
        let thread = std::mem::replace(&mut *self.thread.lock(), Thread::Stopped);
        if let Thread::Running(requests, ended) = thread {
            drop(requests);
            self.header.message_signal(self.header.rank).notify();
            // An interrupt only cuts the grace short.
            let _ = ended.wait(grace);
            self.stop.store(true, Ordering::Relaxed);
        }
        *self.connector.lock() = None;
    }

    fn post(&self, direction: Direction, tag: i64, payload: Box<dyn Payload>) -> Result<Transfer> {
        refuse_if_inherited(&self.header)?;
        let (header, size) = (Arc::clone(&self.header), self.header.size);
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
        header.message_signal(header.rank).notify();
        Ok(Transfer { pending, direction, tag, withdrawn, header, timeout: *self.timeout.lock() })
    }

    fn start(&self) -> Result<Thread> {
        let ((sender, requests), (promise, ended)) = (channel(), promise());
        let connector = self.connector.lock();
        let wire = |(peer, (writer, reader))| match &*connector {
            Some(connector) if !self.header.is_local(peer) => Wire::Network(connector.pipe(peer)),
            _ => Wire::Shared(writer, reader),
        };
        let wires = open_rings(&self.header)?.into_iter().enumerate().map(wire).collect();
        let (engine, stop) = (Engine::new(Arc::clone(&self.header), wires, requests), Arc::clone(&self.stop));
        let run = move || promise.resolve(contain(|| engine.run(&stop)));
        thread::Builder::new()
            .name("bucketline-p2p".into())
            .spawn(run)
            .map_err(failed_to("start the thread for messages"))?;
        Ok(Thread::Running(sender, ended))
    }
}

impl Drop for PointToPoint {
    fn drop(&mut self) {
        self.close(Duration::ZERO);
    }
}
