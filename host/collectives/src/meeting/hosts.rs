//! The second part of a meeting, on several hosts: each rank finds its leader, and the leaders connect.

use std::net::SocketAddr;
use std::sync::Arc;
use std::thread;

use bucketline_core::name_ranks;
use serde::{Deserialize, Serialize};

use super::notices::Notices;
use super::{GRACE, Invitation, Meeting, Place, Roster, create_file, process_identity};
use crate::endpoint::Endpoint;
use crate::error::FORMING;
use crate::interrupt::SLICE;
use crate::net::{Switchboard, Uninherited};
use crate::patience::Patience;
use crate::shm::{Admission, Door, Knock, SharedFile, Slots};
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
    Admitted(SharedFile),
    Leader(Door),
    Guest(Knock),
}

impl Meeting<'_> {
    pub(super) fn join_hosts(
        &self,
        invitation: &Invitation,
        place: Place,
    ) -> Result<(Endpoint, Uninherited<Switchboard>)> {
        let (rank, process) = (self.member.rank, process_identity());
        let attempt = self.notices.of_attempt(&invitation.id);
        let mut vigil = self.vigil(&invitation.id);
        match &place {
            Place::WithRank0(_) if rank == 0 => (1..self.member.size).for_each(|other| vigil.watch(other)),
            Place::Elsewhere(_, roster) if roster.ids.keys().next() == Some(&rank) => vigil.watch(0),
            _ => {}
        }
        let listener = vigil.take_listener(self.network)?;
        drop(vigil);
        let (leader, mut role) = match place {
            Place::WithRank0(admission) => (0, Role::Admitted(admission.file)),
            Place::Elsewhere(door, roster) => match self.find_leader(invitation, &roster)? {
                Some(knock) => (knock.leader, Role::Guest(knock)),
                None => (rank, Role::Leader(door)),
            },
        };
        let own = Entry { leader, address: listener.address, process, has_carrier: self.network.carrier.is_some() };
        attempt.post(&format!("entry/{rank}"), &own)?;
        let directory =
            if rank == 0 { self.compile_directory(&attempt)? } else { self.await_directory(&attempt, &mut role)? };
        let topology = self.survey(&directory)?;

        let file = self.share_file(role, &topology)?;
        let slots = Slots::open(file, rank, topology, process)?;
        let board = Arc::clone(&slots.board);
        for (other, entry) in directory.iter().enumerate().filter(|&(other, _)| !board.is_neighbour(other)) {
            board.introduce(other, entry.process);
        }
        let addresses = directory.iter().map(|entry| entry.address).collect();
        let switchboard = Switchboard::start(listener, &board, invitation.key, addresses, self.network)?;
        let mut patience = Patience::new(self.member.timeout);
        let mut keep_waiting = |missing: &[usize]| {
            self.check()?;
            patience.check(FORMING, |within| format!("{} did not connect {within}", name_ranks(missing)))
        };
        let link_hosts = || {
            // The vigil ends with the links, and heartbeats tell only of ranks that have taken their desks.
            while let Some(&missing) = board.neighbours().iter().find(|&&other| board.process_of(other) == 0) {
                keep_waiting(&[missing])?;
                thread::sleep(attempt.pause());
            }
            switchboard.link_hosts(self.network, keep_waiting)
        };
        let links = (leader == rank).then(link_hosts).transpose();
        // Said before the board is left, so that this host's other ranks find the cause.
        let links = links.map_err(|error| self.complain(error))?;
        let activity = self.finish(&board, invitation);
        Ok((Endpoint::new(slots, activity, self.member.timeout, links), switchboard))
    }

    /// Tries the doors of the lower ranks in order. The first that opens is that of this host's lowest.
    fn find_leader(&self, invitation: &Invitation, roster: &Roster) -> Result<Option<Knock>> {
        let knock = |(&rank, id)| Knock::at(&self.door_name(id), rank, invitation.passwords, self.member).transpose();
        roster.ids.range(..self.member.rank).find_map(knock).transpose()
    }

    fn compile_directory(&self, attempt: &Notices<'_>) -> Result<Vec<Entry>> {
        let (mut directory, mut patience) = (Vec::new(), Patience::new(self.member.timeout));
        for rank in 0..self.member.size {
            directory.push(loop {
                if let Some(entry) = attempt.read(&format!("entry/{rank}"))? {
                    break entry;
                }
                self.check()?;
                patience.check(FORMING, |within| format!("rank {rank} did not give its address {within}"))?;
                thread::sleep(attempt.pause());
            });
        }
        attempt.post("directory", &directory)?;
        Ok(directory)
    }

    fn await_directory(&self, attempt: &Notices<'_>, role: &mut Role) -> Result<Vec<Entry>> {
        let mut patience = Patience::new(self.member.timeout.saturating_add(GRACE));
        loop {
            if let Some(directory) = attempt.read("directory")? {
                return Ok(directory);
            }
            self.check()?;
            patience.check(FORMING, |within| format!("rank 0 did not list the addresses {within}"))?;
            match role {
                Role::Leader(door) => drop(door.attend(attempt.pause())?),
                _ => thread::sleep(attempt.pause()),
            }
        }
    }

    fn survey(&self, directory: &[Entry]) -> Result<Topology> {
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
        let mut patience = Patience::new(self.member.timeout);
        let mut keep_waiting = |ranks: &[usize]| {
            self.check()?;
            patience.check(FORMING, |within| format!("{} did not share memory {within}", name_ranks(ranks)))
        };
        match role {
            Role::Admitted(file) => Ok(file),
            Role::Guest(knock) => {
                let leader = knock.leader;
                let cause = format!("rank {leader} died or gave up before it shared its memory");
                let admission = knock.wait(|| keep_waiting(&[leader]))?;
                admission.map(|admission| admission.file).ok_or(Error::Peer { call: FORMING.into(), cause })
            }
            Role::Leader(mut door) => {
                let neighbours = topology.ranks_of(topology.host_of(self.member.rank));
                let mut seat_all = || {
                    while let Some(&missing) = neighbours.iter().find(|&&rank| !door.has_seated(rank)) {
                        keep_waiting(&[missing])?;
                        door.attend(SLICE)?;
                    }
                    Ok(Admission { file: create_file(self.member)?, spans_hosts: true })
                };
                let outcome = seat_all();
                door.close(outcome).map(|admission| admission.file)
            }
        }
    }
}
