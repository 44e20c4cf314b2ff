//! The second part of a meeting, on several hosts: each rank finds its leader, and the leaders connect.

use std::net::SocketAddr;
use std::sync::Arc;
use std::thread;

use serde::{Deserialize, Serialize};

use super::{GRACE, Invitation, Meeting, Place, Roster, process_identity};
use crate::error::{FORMING, name_ranks};
use crate::net::{Listener, Switchboard};
use crate::patience::{Patience, SLICE};
use crate::shm::{Admission, Board, Door, Knock, SharedFile};
use crate::topology::Topology;
use crate::{Channel, Error, Result};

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
    pub(super) fn join_hosts(&self, invitation: &Invitation, place: Place) -> Result<Channel> {
        let (rank, process) = (self.member.rank, process_identity());
        let (leader, mut role) = match place {
            Place::WithRank0(admission) => (0, Role::Admitted(admission.file)),
            Place::Elsewhere(door, roster) => match self.find_leader(invitation, &roster)? {
                Some(knock) => (knock.leader, Role::Guest(knock)),
                None => (rank, Role::Leader(door)),
            },
        };
        let listener = Listener::bind(self.network)?;
        let own = Entry { leader, address: listener.address, process, has_carrier: self.network.carrier.is_some() };
        self.notices.post(&format!("entry/{rank}"), &own)?;
        let directory = if rank == 0 { self.compile_directory()? } else { self.await_directory(&mut role)? };
        let topology = self.survey(&directory)?;

        let file = self.share_file(role, &topology)?;
        let slots = Board::open(file, rank, topology, process)?;
        let board = Arc::clone(&slots.board);
        for (other, entry) in directory.iter().enumerate().filter(|&(other, _)| !board.is_neighbour(other)) {
            board.introduce(other, entry.process);
        }
        let addresses = directory.iter().map(|entry| entry.address).collect();
        let switchboard = Switchboard::start(listener, &board, invitation.key, addresses, self.network)?;
        let mut patience = Patience::new(self.member.timeout);
        let keep_waiting = |missing: &[usize]| {
            self.notices.check()?;
            patience.check(FORMING, |within| format!("{} did not connect {within}", name_ranks(missing)))
        };
        let links = (leader == rank).then(|| switchboard.link_hosts(self.network, keep_waiting)).transpose();
        // Said before the board is left, so that this host's other ranks find the cause.
        let links = links.map_err(|error| self.notices.complain(rank, error))?;
        Channel::start(slots, self.member.timeout, links, Some(switchboard))
    }

    /// Tries the doors of the lower ranks in order. The first that opens is that of this host's lowest.
    fn find_leader(&self, invitation: &Invitation, roster: &Roster) -> Result<Option<Knock>> {
        let knock = |(&rank, id)| Knock::at(&self.door_name(id), rank, invitation.passwords, self.member).transpose();
        roster.ids.range(..self.member.rank).find_map(knock).transpose()
    }

    fn compile_directory(&self) -> Result<Vec<Entry>> {
        let (mut directory, mut patience) = (Vec::new(), Patience::new(self.member.timeout));
        for rank in 0..self.member.size {
            directory.push(loop {
                if let Some(entry) = self.notices.read(&format!("entry/{rank}"))? {
                    break entry;
                }
                self.notices.check()?;
                patience.check(FORMING, |within| format!("rank {rank} did not give its address {within}"))?;
                thread::sleep(self.notices.pause());
            });
        }
        self.notices.post("directory", &directory)?;
        Ok(directory)
    }

    fn await_directory(&self, role: &mut Role) -> Result<Vec<Entry>> {
        let mut patience = Patience::new(self.member.timeout.saturating_add(GRACE));
        loop {
            if let Some(directory) = self.notices.read("directory")? {
                return Ok(directory);
            }
            self.notices.check()?;
            patience.check(FORMING, |within| format!("rank 0 did not list the addresses {within}"))?;
            match role {
                Role::Leader(door) => drop(door.attend(self.notices.pause())?),
                _ => thread::sleep(self.notices.pause()),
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
            self.notices.check()?;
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
                    Ok(Admission { file: self.create_file()?, spans_hosts: true })
                };
                let outcome = seat_all();
                door.close(outcome).map(|admission| admission.file)
            }
        }
    }
}
