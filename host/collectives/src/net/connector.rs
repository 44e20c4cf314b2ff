//! Makes and accepts a rank's connections.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

use super::address::Listener;
use super::fork::Uninherited;
use super::frame::garbled;
use super::handshake::{self, Purpose};
use super::links::Links;
use super::peers::{Arrival, PeerQueues, Peers};
use super::pipe::Pipe;
use super::reactor::Reactor;
use super::socket::Socket;
use crate::error::{FORMING, failed_to};
use crate::interrupt::SLICE;
use crate::secret::Secret;
use crate::shm::SharedHeader;
use crate::{Error, Network, Result};

/// A caller that has not proved itself by then is dropped. A rank that was merely slow calls again.
const PROOF_WITHIN: Duration = Duration::from_secs(10);
/// Beyond two for each rank, this many callers may be unproved at once. One more drops the oldest.
const SPARE_CALLERS: usize = 64;

/// Listens for as long as it lives.
pub struct Connector {
    peers: Arc<Peers>,
    arrivals: Mutex<mpsc::Receiver<Arrival>>,
    reactor: Reactor,
}

impl Connector {
    pub fn start(
        listener: Listener,
        header: &Arc<SharedHeader>,
        key: Secret,
        addresses: Vec<SocketAddr>,
        network: &Network,
    ) -> Result<Uninherited<Self>> {
        let (reactor, (sender, arrivals)) = (Reactor::start()?, mpsc::channel());
        let (header, link_timeout) = (Arc::clone(header), network.link_timeout);
        let queues = addresses.iter().map(|_| PeerQueues::default()).collect();
        let peers = Arc::new(Peers { header, queues, key, addresses, link_timeout, arrivals: sender });
        let entered = reactor.handle.enter();
        let listener = (listener.mark, TcpListener::from_std(listener.socket).map_err(failed_to("listen"))?);
        let shared = Arc::clone(&peers);
        tokio::spawn(async move {
            // Moved in whole, so that the mark goes with the socket.
            let listener = listener;
            shared.listen(&listener.1).await;
        });
        drop(entered);
        Ok(Uninherited::new(Self { peers, arrivals: Mutex::new(arrivals), reactor }))
    }

    /// Connects this leader with all others: it calls the lower ones, and the higher ones call it. `keep_waiting` is
    /// given those still missing now and then, and ends the wait by failing.
    pub fn link_hosts(
        &self,
        network: &Network,
        mut keep_waiting: impl FnMut(&[usize]) -> Result<()>,
    ) -> Result<Uninherited<Links>> {
        let (header, topology) = (&self.peers.header, &self.peers.header.topology);
        for host in 0..header.host {
            for purpose in [Purpose::Heartbeats, Purpose::Collectives] {
                self.reactor.handle.spawn(Arc::clone(&self.peers).call_leader(topology.leader_of(host), purpose));
            }
        }
        let mut sockets: Vec<[Option<Socket>; 2]> = (0..topology.hosts()).map(|_| [None, None]).collect();
        loop {
            let missing = topology.hosts_but(header.host).filter(|&host| sockets[host].iter().any(Option::is_none));
            let missing: Vec<usize> = missing.map(|host| topology.leader_of(host)).collect();
            if missing.is_empty() {
                let pairs = sockets.into_iter().map(|[heartbeats, collectives]| heartbeats.zip(collectives));
                return Links::start(header, pairs.collect(), network).map(Uninherited::new);
            }
            match self.arrivals.lock().recv_timeout(SLICE) {
                Ok(arrival) => {
                    let (rank, purpose, socket) = arrival?;
                    sockets[topology.host_of(rank)][purpose as usize] = Some(socket);
                }
                Err(_) => keep_waiting(&missing)?,
            }
        }
    }

    /// The way for point-to-point messages to and from `peer`, on another host.
    pub fn pipe(&self, peer: usize) -> Pipe {
        Pipe::new(Arc::clone(&self.peers), self.reactor.handle.clone(), peer)
    }
}

impl Peers {
    async fn listen(self: Arc<Self>, listener: &TcpListener) {
        let mut unproved: VecDeque<AbortHandle> = VecDeque::new();
        loop {
            let Ok((stream, address)) = listener.accept().await else {
                // Out of descriptors, most likely.
                sleep(SLICE).await;
                continue;
            };
            unproved.retain(|task| !task.is_finished());
            if unproved.len() >= 2 * self.header.size + SPARE_CALLERS {
                unproved.pop_front().inspect(AbortHandle::abort);
            }
            let peers = Arc::clone(&self);
            let task = tokio::spawn(async move {
                if let Err(error) = peers.answer(stream).await {
                    log::debug!("dropped a connection from {address}: {error}");
                }
            });
            unproved.push_back(task.abort_handle());
        }
    }

    async fn answer(self: Arc<Self>, stream: TcpStream) -> io::Result<()> {
        let socket = Socket::new(stream)?;
        let caller = timeout(PROOF_WITHIN, handshake::examine(&socket, &self.key, self.header.rank)).await??;
        if caller.rank >= self.header.size {
            return Err(garbled("a rank that is not in the group"));
        }
        if caller.purpose == Purpose::Messages {
            tokio::spawn(self.receive_messages(caller, socket));
        } else {
            caller.welcome(&socket).await?;
            let _connector_is_gone = self.arrivals.send(Ok((caller.rank, caller.purpose, socket)));
        }
        Ok(())
    }

    async fn call_leader(self: Arc<Self>, rank: usize, purpose: Purpose) {
        let arrival = self.call(rank, purpose).await.map(|socket| (rank, purpose, socket)).map_err(|error| {
            let cause = format!(
                "rank {} could not connect to rank {rank} at {}: {error}. If that rank is alive, set \
                 BUCKETLINE_SOCKET_IFNAME to an interface that all hosts reach, and let TCP through on it",
                self.header.rank, self.addresses[rank]
            );
            Error::Peer { call: FORMING.into(), cause }
        });
        let _connector_is_gone = self.arrivals.send(arrival);
    }
}
