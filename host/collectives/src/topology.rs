//! The ranks of a group, and which of them share a host.

use std::time::Duration;

/// One process's place in a group.
#[derive(Clone, Copy, Debug)]
pub struct Membership {
    /// This process's rank, from 0.
    pub rank: usize,
    /// The number of ranks.
    pub size: usize,
    /// How long to wait for another rank.
    pub timeout: Duration,
}

/// A host's *leader* is its lowest rank, and hosts are numbered in the order of their leaders.
pub struct Topology {
    ranks: Vec<Vec<usize>>,
    host_of: Vec<usize>,
}

impl Topology {
    pub fn one_host(size: usize) -> Self {
        Self { ranks: vec![(0..size).collect()], host_of: vec![0; size] }
    }

    /// From each rank's leader. There is none if a rank follows a higher one, or one that does not lead.
    pub fn from_leaders(leaders: &[usize]) -> Option<Self> {
        let mut topology = Self { ranks: Vec::new(), host_of: Vec::new() };
        for (rank, &leader) in leaders.iter().enumerate() {
            let host = if leader == rank {
                topology.ranks.push(Vec::new());
                topology.ranks.len() - 1
            } else {
                *topology.host_of.get(leader).filter(|_| leaders[leader] == leader)?
            };
            topology.ranks[host].push(rank);
            topology.host_of.push(host);
        }
        Some(topology)
    }

    pub fn size(&self) -> usize {
        self.host_of.len()
    }

    pub fn hosts(&self) -> usize {
        self.ranks.len()
    }

    pub fn host_of(&self, rank: usize) -> usize {
        self.host_of[rank]
    }

    /// In ascending order.
    pub fn ranks_of(&self, host: usize) -> &[usize] {
        &self.ranks[host]
    }

    pub fn leader_of(&self, host: usize) -> usize {
        self.ranks[host][0]
    }

    pub fn hosts_but(&self, host: usize) -> impl Iterator<Item = usize> + use<> {
        (0..self.hosts()).filter(move |&other| other != host)
    }
}
