//! What a rank's network tasks share: how to reach each other rank, and the bytes queued for it.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::handshake::{self, Purpose};
use super::socket::{Socket, is_hang_up};
use crate::Result;
use crate::interrupt::SLICE;
use crate::secret::Secret;
use crate::shm::SharedHeader;

const REDIALS: usize = 8;

/// A connection with a leader, or why there is none.
pub type Arrival = Result<(usize, Purpose, Socket)>;

pub struct Peers {
    pub header: Arc<SharedHeader>,
    /// One for each rank.
    pub queues: Vec<PeerQueues>,
    pub key: Secret,
    pub addresses: Vec<SocketAddr>,
    pub link_timeout: Duration,
    pub arrivals: mpsc::Sender<Arrival>,
}

#[derive(Default)]
pub struct Queues {
    pub outgoing: Vec<u8>,
    /// Written to the pipe, and not yet gone from this host.
    pub unsent: usize,
    pub incoming: VecDeque<u8>,
    pub is_sending: bool,
    pub is_receiving: bool,
    pub ended: Option<Instant>,
}

/// What lies between the message thread and the network thread, for one peer.
#[derive(Default)]
pub struct PeerQueues {
    pub queues: Mutex<Queues>,
    pub filled: Notify,
    pub emptied: Notify,
}

impl Peers {
    /// Waits without limit for a rank that is frozen, but not for a host that does not answer.
    pub async fn call(&self, rank: usize, purpose: Purpose) -> io::Result<Socket> {
        let mut redials = 0..REDIALS;
        loop {
            let stream = timeout(self.link_timeout, TcpStream::connect(self.addresses[rank])).await;
            let socket = Socket::new(stream.map_err(|_| io::ErrorKind::TimedOut)??)?;
            match handshake::call(&socket, &self.key, [self.header.rank, rank], purpose).await {
                Err(error) if is_hang_up(&error) && redials.next().is_some() => sleep(SLICE).await,
                outcome => return outcome.map(|()| socket),
            }
        }
    }
}
