//! A sequence of collectives among a fixed set of ranks.

mod messages;
mod moving;
mod reducing;

use std::time::Duration;

use crate::algorithms::Algorithms;
use crate::endpoint::Endpoint;
use crate::hosts::SeveralHosts;
use crate::net::{Connector, Uninherited};
use crate::one_host::OneHost;
use crate::{Call, Error, MAX_RANKS, Membership, Network, RankObserver, Result, Store, rendezvous};

/// Carries collectives, one at a time, in the same order on every rank.
pub struct Channel {
    pub(crate) end: Endpoint,
    /// Among several hosts, until a queue drops it or point-to-point messages take it.
    pub(crate) connector: Option<Uninherited<Connector>>,
    algorithms: Box<dyn Algorithms>,
}

impl Channel {
    /// Waits until every rank has called this with the same `name`. A name may be used again afterwards.
    pub fn connect(store: &dyn Store, name: &str, member: Membership) -> Result<Self> {
        Self::connect_over(&Network::from_environment()?, store, name, member)
    }

    /// The same, with settings that do not come from the environment.
    pub fn connect_over(network: &Network, store: &dyn Store, name: &str, member: Membership) -> Result<Self> {
        let Membership { rank, size, .. } = member;
        if rank >= size || size > MAX_RANKS {
            return Err(Error::Invalid(format!(
                "rank {rank} of {size} is not possible; the most ranks is {MAX_RANKS}"
            )));
        }
        rendezvous::connect(store, name, member, network, |end, connector| {
            let algorithms: Box<dyn Algorithms> =
                if end.header().spans_hosts() { Box::new(SeveralHosts) } else { Box::new(OneHost::default()) };
            let mut channel = Self { end, connector, algorithms };
            channel.barrier(Call::named("setup")).map(|()| channel)
        })
    }

    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.end.header().rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.end.header().size
    }

    /// The number of hosts that the ranks are on.
    pub fn hosts(&self) -> usize {
        self.end.header().topology.hosts()
    }

    /// The ranks of that `host`, in ascending order.
    pub fn ranks_of(&self, host: usize) -> &[usize] {
        self.end.header().topology.ranks_of(host)
    }

    /// The ranks of this host in ascending order. The first is its leader.
    pub fn local_ranks(&self) -> &[usize] {
        self.end.header().local_ranks()
    }

    /// How many threads this rank may use for one large loop.
    pub fn threads(&self) -> usize {
        crate::cores::share_among(self.local_ranks().len())
    }

    /// Replaces the time to wait for another rank, and returns the old one.
    pub fn set_timeout(&mut self, timeout: Duration) -> Duration {
        std::mem::replace(&mut self.end.timeout, timeout)
    }

    /// Runs `calls` under a `timeout` of their own. The caller may mean to go on once that has passed, so they never
    /// count as part of a deadlock.
    pub fn with_timeout<T>(&mut self, timeout: Duration, calls: impl FnOnce(&mut Self) -> T) -> T {
        let usual = self.set_timeout(timeout);
        self.end.activity.set_has_own_timeout(true);
        let output = calls(self);
        self.end.activity.set_has_own_timeout(false);
        self.end.timeout = usual;
        output
    }

    /// The bytes of tensors that have gone from this rank to others, counted once for each receiver. Among several
    /// hosts, a leader's include those that it passes on, and another host counts as one receiver.
    pub fn bytes_sent(&self) -> u64 {
        self.end.bytes_sent
    }

    /// How many collectives it has begun.
    pub fn collectives(&self) -> u64 {
        self.end.sequence
    }

    /// The time to wait for another rank.
    pub fn timeout(&self) -> Duration {
        self.end.timeout
    }

    /// A way for other threads to see where the ranks are.
    pub fn observer(&self) -> RankObserver {
        RankObserver::new(self.end.header())
    }

    /// Gives up for good, and tells the other ranks at once. For errors that leave this rank out of step.
    pub fn fail(&mut self, error: Error) -> Error {
        self.end.fail(error)
    }

    /// Returns once every rank has called it.
    pub fn barrier(&mut self, call: Call<'_>) -> Result<()> {
        self.end.begin(call, format_args!(""))?;
        self.algorithms.barrier(&mut self.end)
    }

    fn check_root(&self, root: usize) -> Result<()> {
        let size = self.size();
        if root < size { Ok(()) } else { Err(Error::Invalid(format!("there is no rank {root} in a group of {size}"))) }
    }

    fn check_one_each(&self, what: &str, count: usize) -> Result<()> {
        let size = self.size();
        let wrong = || Error::Invalid(format!("a group of {size} needs one {what} for each rank, not {count}"));
        if count == size { Ok(()) } else { Err(wrong()) }
    }
}
