//! The second part of a rendezvous, on several hosts: each rank finds its leader, and the leaders connect.

use std::net::SocketAddr;
use std::sync::Arc;
use std::thread;

use bucketline_core::name_ranks;
use serde::{Deserialize, Serialize};

use super::keys::StoreKeys;
use super::{Announcement, GRACE, Place, RemoteRanks, Rendezvous, create_file, process_identity};
use crate::deadline::Deadline;
use crate::endpoint::Endpoint;
use crate::error::FORMING;
use crate::interrupt::SLICE;
use crate::net::{Connector, Uninherited};
use crate::shm::{FileGrant, FileRequest, FileServer, SharedFile, Slots};
use crate::topology::Topology;
use crate::{Error, Result};

/// One rank's line in the directory.
#[derive(Serialize, Deserialize)]
struct Entry {
    leader: usize,
    address: SocketAddr,
    process: u64,
    has_carrier: bool,
}

/// How a rank comes by its host's file.
enum Role {
    Granted(SharedFile),
    Leader(FileServer),
    Follower(FileRequest),
}

impl Rendezvous<'_> {
    pub(super) fn join_hosts(
        &self,
        announcement: &Announcement,
        place: Place,
    ) -> Result<(Endpoint, Uninherited<Connector>)> {
        let (rank, process) = (self.member.rank, process_identity());
        let attempt = self.keys.of_attempt(&announcement.id);
        let mut probe = self.probe(&announcement.id);
        match &place {
            Place::WithRank0(_) if rank == 0 => (1..self.member.size).for_each(|other| probe.watch(other)),
            Place::Elsewhere(_, remote) if remote.ids.keys().next() == Some(&rank) => probe.watch(0),
            _ => {}
        }
        let listener = probe.take_listener(self.network)?;
        drop(probe);
        let (leader, mut role) = match place {
            Place::WithRank0(grant) => (0, Role::Granted(grant.file)),
            Place::Elsewhere(server, remote) => match self.find_leader(announcement, &remote)? {
                Some(request) => (request.leader, Role::Follower(request)),
                None => (rank, Role::Leader(server)),
            },
        };
        let own = Entry { leader, address: listener.address, process, has_carrier: self.network.carrier.is_some() };
        // A failure is reported before this rank closes its sockets, so that the others find the cause.
        let report = |error| self.report_failure(error);
        attempt.post(&format!("entry/{rank}"), &own).map_err(report)?;
        let directory =
            if rank == 0 { self.compile_directory(&attempt) } else { self.await_directory(&attempt, &mut role) };
        let directory = directory.map_err(report)?;
        let topology = self.topology_of(&directory).map_err(report)?;

        let file = self.share_file(role, &topology).map_err(report)?;
        let slots = Slots::open(file, rank, topology, process).map_err(report)?;
        let header = Arc::clone(&slots.header);
        for (other, entry) in directory.iter().enumerate().filter(|&(other, _)| !header.is_local(other)) {
            header.register_remote(other, entry.process);
        }
        let addresses = directory.iter().map(|entry| entry.address).collect();
        let connector = Connector::start(listener, &header, announcement.key, addresses, self.network)?;
        let mut deadline = Deadline::new(self.member.timeout);
        let mut keep_waiting = |missing: &[usize]| {
            self.check()?;
            deadline.check(FORMING, |within| format!("{} did not connect {within}", name_ranks(missing)))
        };
        let link_hosts = || {
            // The port probe ends with the links, and heartbeats tell only of ranks that have opened the shared file.
            while let Some(&missing) = header.local_ranks().iter().find(|&&other| header.process_of(other) == 0) {
                keep_waiting(&[missing])?;
                thread::sleep(attempt.pause());
            }
            connector.link_hosts(self.network, keep_waiting)
        };
        let links = (leader == rank).then(link_hosts).transpose().map_err(report)?;
        let activity = self.finish(&header, announcement);
        Ok((Endpoint::new(slots, activity, self.member.timeout, links), connector))
    }

    /// Tries the file servers of the lower ranks in order. The first that answers is that of this host's lowest.
    fn find_leader(&self, announcement: &Announcement, remote: &RemoteRanks) -> Result<Option<FileRequest>> {
        let request = |(&rank, id)| {
            FileRequest::send(&self.server_name(id), rank, announcement.passwords, self.member).transpose()
        };
        remote.ids.range(..self.member.rank).find_map(request).transpose()
    }

    fn compile_directory(&self, attempt: &StoreKeys<'_>) -> Result<Vec<Entry>> {
        let (mut directory, mut deadline) = (Vec::new(), Deadline::new(self.member.timeout));
        for rank in 0..self.member.size {
            directory.push(loop {
                if let Some(entry) = attempt.read(&format!("entry/{rank}"))? {
                    break entry;
                }
                self.check()?;
                deadline.check(FORMING, |within| format!("rank {rank} did not give its address {within}"))?;
                thread::sleep(attempt.pause());
            });
        }
        attempt.post("directory", &directory)?;
        Ok(directory)
    }

    fn await_directory(&self, attempt: &StoreKeys<'_>, role: &mut Role) -> Result<Vec<Entry>> {
        let mut deadline = Deadline::new(self.member.timeout.saturating_add(GRACE));
        loop {
            if let Some(directory) = attempt.read("directory")? {
                return Ok(directory);
            }
            self.check()?;
            deadline.check(FORMING, |within| format!("rank 0 did not list the addresses {within}"))?;
            match role {
                Role::Leader(server) => drop(self.unless_explained(server.accept_one(attempt.pause()))?),
                _ => thread::sleep(attempt.pause()),
            }
        }
    }

    fn topology_of(&self, directory: &[Entry]) -> Result<Topology> {
        let invalid = |text: &str| Error::Invalid(format!("{FORMING}: {text}"));
        if let Some(odd) = directory.iter().position(|entry| entry.has_carrier != directory[0].has_carrier) {
            return Err(invalid(&format!("rank 0 and rank {odd} differ in BUCKETLINE_NETWORK")));
        }
        let leaders: Vec<usize> = directory.iter().map(|entry| entry.leader).collect();
        Topology::from_leaders(&leaders).filter(|topology| topology.size() == self.member.size).ok_or_else(|| {
            invalid("some ranks of a host can reach each other and some cannot; give each set its own BUCKETLINE_HOST")
        })
    }

    fn share_file(&self, role: Role, topology: &Topology) -> Result<SharedFile> {
        let mut deadline = Deadline::new(self.member.timeout);
        let mut keep_waiting = |ranks: &[usize]| {
            self.check()?;
            deadline.check(FORMING, |within| format!("{} did not share memory {within}", name_ranks(ranks)))
        };
        match role {
            Role::Granted(file) => Ok(file),
            Role::Follower(request) => {
                let leader = request.leader;
                let cause = format!("rank {leader} died or gave up before it shared its memory");
                let grant = request.wait(|| keep_waiting(&[leader]))?;
                grant.map(|grant| grant.file).ok_or(Error::Peer { call: FORMING.into(), cause })
            }
            Role::Leader(mut server) => {
                let local_ranks = topology.ranks_of(topology.host_of(self.member.rank));
                let mut accept_all = || {
                    while let Some(&missing) = local_ranks.iter().find(|&&rank| !server.has_connected(rank)) {
                        keep_waiting(&[missing])?;
                        self.unless_explained(server.accept_one(SLICE))?;
                    }
                    Ok(FileGrant { file: create_file(self.member)?, spans_hosts: true })
                };
                let outcome = accept_all().map_err(|error| self.report_failure(error));
                server.close(outcome).map(|grant| grant.file)
            }
        }
    }
}
