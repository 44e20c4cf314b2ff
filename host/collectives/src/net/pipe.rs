//! Byte queues between two ranks on different hosts, for point-to-point messages. The sender makes the connection.

use std::convert::Infallible;
use std::io::{self, Read};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;

use super::frame::{FrameHeader, Kind, garbled};
use super::handshake::{Caller, Purpose};
use super::peers::{PeerQueues, Peers};
use super::socket::Socket;

/// As much as waits for the network, and about as much as waits for a receive.
const QUEUE_BYTES: usize = 256 << 10;
/// After a connection has ended, the time for a heartbeat to say why.
const EXPLAINED_WITHIN: Duration = Duration::from_secs(1);

/// The message thread's end.
pub struct Pipe {
    peers: Arc<Peers>,
    /// Until the connection has been started.
    reactor: Option<Handle>,
    peer: usize,
}

impl Pipe {
    pub(super) fn new(peers: Arc<Peers>, reactor: Handle, peer: usize) -> Self {
        Self { peers, reactor: Some(reactor), peer }
    }

    fn peer_queues(&self) -> &PeerQueues {
        &self.peers.queues[self.peer]
    }

    fn connect(&mut self) {
        if let Some(reactor) = self.reactor.take() {
            reactor.spawn(Arc::clone(&self.peers).send_messages(self.peer));
        }
    }

    /// Makes sure that the peer's end will be noticed. Once a leader has gone, only a connection of its own shows that.
    pub fn watch_for_exit(&mut self) {
        let header = &self.peers.header;
        let leaders = [header.leader(), header.topology.leader_of(header.topology.host_of(self.peer))];
        if self.reactor.is_some() && !header.is_gone(self.peer) && leaders.iter().any(|&leader| header.is_gone(leader))
        {
            self.connect();
        }
    }

    pub fn room(&self) -> usize {
        QUEUE_BYTES - self.peer_queues().queues.lock().outgoing.len()
    }

    /// Writes as much of `bytes` as there is room for, and returns how much that was.
    pub fn write(&mut self, bytes: &[u8]) -> usize {
        self.connect();
        let len = bytes.len().min(self.room());
        if len > 0 {
            let mut queues = self.peer_queues().queues.lock();
            queues.outgoing.extend_from_slice(&bytes[..len]);
            queues.unsent += len;
            self.peer_queues().filled.notify_one();
        }
        len
    }

    /// Whether all that was written would arrive if this host went away now.
    pub fn is_flushed(&self) -> bool {
        self.peer_queues().queues.lock().unsent == 0
    }

    pub fn available(&self) -> usize {
        self.peer_queues().queues.lock().incoming.len()
    }

    /// Fills as much of `bytes` as has arrived, and returns how much that was.
    pub fn read(&mut self, bytes: &mut [u8]) -> usize {
        let mut queues = self.peer_queues().queues.lock();
        let len = bytes.len().min(queues.incoming.len());
        if len > 0 {
            let _enough_is_there = queues.incoming.read_exact(&mut bytes[..len]);
            self.peer_queues().emptied.notify_one();
        }
        len
    }

    /// Whether the peer is gone, and none of its bytes are still on their way.
    pub fn is_dead(&self) -> bool {
        let header = &self.peers.header;
        let is_gone = header.is_gone(self.peer);
        let queues = self.peer_queues().queues.lock();
        let has_ended = queues.ended.is_some_and(|at| at.elapsed() > EXPLAINED_WITHIN);
        // A full queue means that nobody listens, so that only sends can be waiting.
        let may_bring_more = queues.is_receiving && queues.incoming.len() < QUEUE_BYTES;
        // The peer may have taken a message and left before this rank has seen it go.
        let may_flush = queues.is_sending && queues.unsent > 0;
        header.is_unreachable(self.peer) || (!may_bring_more && !may_flush && (is_gone || has_ended))
    }
}

impl Peers {
    async fn send_messages(self: Arc<Self>, peer: usize) {
        let Err(error) = self.write_messages(peer).await;
        log::debug!("the connection for messages to rank {peer} has ended: {error}");
        let mut queues = self.queues[peer].queues.lock();
        (queues.is_sending, queues.ended) = (false, queues.ended.or(Some(Instant::now())));
    }

    async fn write_messages(&self, peer: usize) -> io::Result<Infallible> {
        let (socket, peer_queues) = (self.call(peer, Purpose::Messages).await?, &self.queues[peer]);
        peer_queues.queues.lock().is_sending = true;
        let (mut with_kernel, mut reply) = (0, [0]);
        loop {
            tokio::select! {
                biased;
                () = peer_queues.filled.notified() => {
                    let bytes = std::mem::take(&mut peer_queues.queues.lock().outgoing);
                    self.wake_message_thread();
                    socket.write_frame(FrameHeader::new(Kind::Messages, &bytes), &bytes).await?;
                    with_kernel += bytes.len();
                }
                outcome = socket.drained(), if with_kernel > 0 => {
                    outcome?;
                    peer_queues.queues.lock().unsent -= std::mem::take(&mut with_kernel);
                    self.wake_message_thread();
                }
                outcome = socket.read(&mut reply), if with_kernel == 0 => {
                    return outcome.and(Err(garbled("a reply to a message")));
                }
            }
        }
    }

    pub(super) async fn receive_messages(self: Arc<Self>, caller: Caller, socket: Socket) {
        let peer_queues = &self.queues[caller.rank];
        // Noted before the caller can send, so that its exit is never seen ahead of its messages.
        peer_queues.queues.lock().is_receiving = true;
        let Err(error) = self.read_messages(&caller, &socket).await;
        log::debug!("the connection for messages from rank {} has ended: {error}", caller.rank);
        let mut queues = peer_queues.queues.lock();
        (queues.is_receiving, queues.ended) = (false, queues.ended.or(Some(Instant::now())));
    }

    async fn read_messages(&self, caller: &Caller, socket: &Socket) -> io::Result<Infallible> {
        caller.welcome(socket).await?;
        let peer_queues = &self.queues[caller.rank];
        loop {
            let frame = socket.read_frame().await?;
            if frame.header != FrameHeader::new(Kind::Messages, &frame.payload) {
                return Err(garbled("something other than a message"));
            }
            peer_queues.queues.lock().incoming.extend(&frame.payload[..]);
            self.wake_message_thread();
            while peer_queues.queues.lock().incoming.len() >= QUEUE_BYTES {
                peer_queues.emptied.notified().await;
            }
        }
    }

    fn wake_message_thread(&self) {
        self.header.message_signal(self.header.rank).notify();
    }
}
