//! Byte queues between two ranks on different hosts, for point-to-point messages. The sender makes the connection.

use std::convert::Infallible;
use std::io::{self, Read};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;

use super::frame::{Header, Kind, garbled};
use super::handshake::{Caller, Purpose};
use super::peers::{Exchange, Tray};
use super::socket::Socket;

/// As much as waits for the network, and about as much as waits for a receive.
const QUEUE_BYTES: usize = 256 << 10;
/// After a connection has ended, the time for a heartbeat to say why.
const EXPLAINED_WITHIN: Duration = Duration::from_secs(1);

/// The mailbox's end.
pub struct Pipe {
    exchange: Arc<Exchange>,
    /// Until the connection has been started.
    reactor: Option<Handle>,
    peer: usize,
}

impl Pipe {
    pub(super) fn new(exchange: Arc<Exchange>, reactor: Handle, peer: usize) -> Self {
        Self { exchange, reactor: Some(reactor), peer }
    }

    fn tray(&self) -> &Tray {
        &self.exchange.trays[self.peer]
    }

    fn connect(&mut self) {
        if let Some(reactor) = self.reactor.take() {
            reactor.spawn(Arc::clone(&self.exchange).send_mail(self.peer));
        }
    }

    /// Makes sure that the peer's end will be noticed. Once a leader has gone, only a connection of its own shows that.
    pub fn keep_in_sight(&mut self) {
        let board = &self.exchange.board;
        let leaders = [board.leader(), board.topology.leader_of(board.topology.host_of(self.peer))];
        if self.reactor.is_some() && !board.is_gone(self.peer) && leaders.iter().any(|&leader| board.is_gone(leader)) {
            self.connect();
        }
    }

    pub fn room(&self) -> usize {
        QUEUE_BYTES - self.tray().queues.lock().outgoing.len()
    }

    /// Writes as much of `bytes` as there is room for, and returns how much that was.
    pub fn write(&mut self, bytes: &[u8]) -> usize {
        self.connect();
        let len = bytes.len().min(self.room());
        if len > 0 {
            let mut queues = self.tray().queues.lock();
            queues.outgoing.extend_from_slice(&bytes[..len]);
            queues.unsent += len;
            self.tray().filled.notify_one();
        }
        len
    }

    /// Whether all that was written would arrive if this host went away now.
    pub fn is_flushed(&self) -> bool {
        self.tray().queues.lock().unsent == 0
    }

    pub fn available(&self) -> usize {
        self.tray().queues.lock().incoming.len()
    }

    /// Fills as much of `bytes` as has arrived, and returns how much that was.
    pub fn read(&mut self, bytes: &mut [u8]) -> usize {
        let mut queues = self.tray().queues.lock();
        let len = bytes.len().min(queues.incoming.len());
        if len > 0 {
            let _enough_is_there = queues.incoming.read_exact(&mut bytes[..len]);
            self.tray().emptied.notify_one();
        }
        len
    }

    /// Whether the peer is gone, and none of its bytes are still on their way.
    pub fn is_dead(&self) -> bool {
        let board = &self.exchange.board;
        let is_gone = board.is_gone(self.peer);
        let queues = self.tray().queues.lock();
        let has_ended = queues.ended.is_some_and(|at| at.elapsed() > EXPLAINED_WITHIN);
        // A full queue means that nobody listens, so that only sends can be waiting.
        let may_bring_more = queues.is_receiving && queues.incoming.len() < QUEUE_BYTES;
        // The peer may have taken a message and left before this rank has seen it go.
        let may_flush = queues.is_sending && queues.unsent > 0;
        board.is_unreachable(self.peer) || (!may_bring_more && !may_flush && (is_gone || has_ended))
    }
}

impl Exchange {
    async fn send_mail(self: Arc<Self>, peer: usize) {
        let Err(error) = self.pour_out(peer).await;
        log::debug!("the connection for messages to rank {peer} has ended: {error}");
        let mut queues = self.trays[peer].queues.lock();
        (queues.is_sending, queues.ended) = (false, queues.ended.or(Some(Instant::now())));
    }

    async fn pour_out(&self, peer: usize) -> io::Result<Infallible> {
        let (socket, tray) = (self.call(peer, Purpose::Mail).await?, &self.trays[peer]);
        tray.queues.lock().is_sending = true;
        let (mut with_kernel, mut reply) = (0, [0]);
        loop {
            tokio::select! {
                biased;
                () = tray.filled.notified() => {
                    let bytes = std::mem::take(&mut tray.queues.lock().outgoing);
                    self.wake_mailbox();
                    socket.write_frame(Header::new(Kind::Mail, &bytes), &bytes).await?;
                    with_kernel += bytes.len();
                }
                outcome = socket.drained(), if with_kernel > 0 => {
                    outcome?;
                    tray.queues.lock().unsent -= std::mem::take(&mut with_kernel);
                    self.wake_mailbox();
                }
                outcome = socket.read(&mut reply), if with_kernel == 0 => {
                    return outcome.and(Err(garbled("a reply to a message")));
                }
            }
        }
    }

    pub(super) async fn take_mail(self: Arc<Self>, caller: Caller, socket: Socket) {
        let tray = &self.trays[caller.rank];
        // Noted before the caller can send, so that its exit is never seen ahead of its messages.
        tray.queues.lock().is_receiving = true;
        let Err(error) = self.pour_in(&caller, &socket).await;
        log::debug!("the connection for messages from rank {} has ended: {error}", caller.rank);
        let mut queues = tray.queues.lock();
        (queues.is_receiving, queues.ended) = (false, queues.ended.or(Some(Instant::now())));
    }

    async fn pour_in(&self, caller: &Caller, socket: &Socket) -> io::Result<Infallible> {
        caller.welcome(socket).await?;
        let tray = &self.trays[caller.rank];
        loop {
            let frame = socket.read_frame().await?;
            if frame.header != Header::new(Kind::Mail, &frame.payload) {
                return Err(garbled("something other than a message"));
            }
            tray.queues.lock().incoming.extend(&frame.payload);
            self.wake_mailbox();
            while tray.queues.lock().incoming.len() >= QUEUE_BYTES {
                tray.emptied.notified().await;
            }
        }
    }

    fn wake_mailbox(&self) {
        self.board.mail_bell(self.board.rank).ring();
    }
}
