//! Notices a death during the rendezvous, before there are heartbeats.
//!
//! Once a rank knows that there are several hosts, it opens its port and posts the address. Rank 0 tries those ports
//! now and then, and one rank elsewhere tries that of rank 0. A kernel accepts the call for a rank that
//! is busy or frozen, and refuses it for one that has ended.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use super::keys::StoreKeys;
use crate::error::FORMING;
use crate::net::Listener;
use crate::{Error, Network, Result};

/// Between rounds of calls. A rendezvous is mostly over before the first.
const PAUSE: Duration = Duration::from_millis(500);
/// For one call, and for starting those of one round.
const CALL_TIME: Duration = Duration::from_millis(250);

/// One rank's part in this, during one attempt to connect.
pub struct PortProbe<'a> {
    pub attempt: StoreKeys<'a>,
    rank: usize,
    /// Until the connector takes it.
    listener: Option<Listener>,
    /// With their addresses, once known; the next to be called first.
    watched: VecDeque<(usize, Option<SocketAddr>)>,
    last_round: Instant,
}

impl<'a> PortProbe<'a> {
    pub fn new(attempt: StoreKeys<'a>, rank: usize) -> Self {
        Self { attempt, rank, listener: None, watched: VecDeque::new(), last_round: Instant::now() }
    }

    /// Opens this rank's port, unless it is open.
    pub fn open_port(&mut self, network: &Network) -> Result<()> {
        self.listener = Some(self.take_listener(network)?);
        Ok(())
    }

    pub fn take_listener(&mut self, network: &Network) -> Result<Listener> {
        if let Some(listener) = self.listener.take() {
            return Ok(listener);
        }
        let listener = Listener::bind(network)?;
        self.attempt.post(&format!("address/{}", self.rank), &listener.address)?;
        Ok(listener)
    }

    pub fn watch(&mut self, rank: usize) {
        if self.watched.iter().all(|&(watched, _)| watched != rank) {
            self.watched.push_back((rank, None));
        }
    }

    /// Fails if a rank has given up the attempt, or a watched one has ended.
    pub fn check(&mut self) -> Result<()> {
        self.attempt.check()?;
        if self.last_round.elapsed() < PAUSE {
            return Ok(());
        }
        let start = Instant::now();
        for _ in (0..self.watched.len()).take_while(|_| start.elapsed() < CALL_TIME) {
            let (rank, address) = &mut self.watched[0];
            if address.is_none() {
                *address = self.attempt.read(&format!("address/{rank}"))?;
            }
            if let Some(address) = address.filter(is_closed) {
                let cause = format!(
                    "rank {rank} died or gave up, as its port at {address} is closed. If it is alive, set \
                     BUCKETLINE_SOCKET_IFNAME to an interface that all hosts reach, and let TCP through on it"
                );
                return Err(Error::Peer { call: FORMING.into(), cause });
            }
            self.watched.rotate_left(1);
        }
        self.last_round = Instant::now();
        Ok(())
    }
}

fn is_closed(address: &SocketAddr) -> bool {
    TcpStream::connect_timeout(address, CALL_TIME).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
}
