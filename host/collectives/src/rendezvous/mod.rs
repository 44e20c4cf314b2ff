//! How the ranks of a channel find each other.
//!
//! Rank 0 starts a [`FileServer`] and puts an announcement in the store. The ranks that can reach that server share its
//! host. If that is all of them, the rendezvous is over and no port is opened. Otherwise the others put a registration
//! in the store, rank 0 answers with a list of those remote ranks, and the rendezvous goes on in [`hosts`].
//!
//! An announcement from an earlier group or run names a server that is gone, and its list lacks the random id of the
//! new registration. So a rank reads the announcement again until it reaches the server or finds itself on the list.
//! While ranks are missing, rank 0 answers each registration by itself, so that the [`probe`] can begin.

mod group;
mod hosts;
mod keys;
mod probe;

use std::cell::{Cell, RefCell, RefMut};
use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, LazyLock};
use std::time::Duration;
use std::{process, thread};

use bucketline_core::name_ranks;
use serde::{Deserialize, Serialize};

use self::keys::StoreKeys;
use self::probe::PortProbe;
use crate::deadline::Deadline;
use crate::deadlock::{Activity, GROUP, RendezvousInProgress, Watch};
use crate::endpoint::Endpoint;
use crate::error::FORMING;
use crate::net::{Connector, Uninherited};
use crate::secret::{Secret, secret};
use crate::shm::{FileGrant, FileRequest, FileServer, Passwords, SharedFile, SharedHeader, Slots, file_len};
use crate::topology::Topology;
use crate::{Error, Membership, Network, Result, Store};

const RELEASE: &str = env!("CARGO_PKG_VERSION");
/// How much longer than rank 0 the others wait, so that they hear from it who was missing.
const GRACE: Duration = Duration::from_secs(1);

/// Its first two fields keep their places in every release.
#[derive(Serialize, Deserialize)]
struct Announcement {
    release: String,
    /// Names this attempt, and rank 0's file server.
    id: Secret,
    passwords: Passwords,
    /// What a peer proves on the network.
    key: Secret,
    store_id: u64,
}

#[derive(Serialize, Deserialize)]
struct Registration {
    /// Names the rank's own file server.
    id: Secret,
    size: usize,
}

#[derive(Serialize, Deserialize)]
struct Answer {
    registration: Secret,
    probes_rank_0: bool,
}

#[derive(Serialize, Deserialize)]
struct RemoteRanks {
    /// Of the ranks that are not on rank 0's host.
    ids: BTreeMap<usize, Secret>,
    failure: Option<String>,
}

/// Where the first part of the rendezvous leaves a rank.
enum Place {
    WithRank0(FileGrant),
    Elsewhere(FileServer, RemoteRanks),
}

struct Rendezvous<'a> {
    keys: StoreKeys<'a>,
    /// Those of the group, unless it is the group that connects.
    group: Option<StoreKeys<'a>>,
    member: Membership,
    network: &'a Network,
    /// From when this rank knows that the attempt is a present one, and among several hosts.
    probe: RefCell<Option<PortProbe<'a>>>,
    /// The same in every rendezvous of one group. A rank other than 0 may come before there is one.
    store_id: Option<u64>,
    in_progress: RendezvousInProgress<'a>,
    watch: RefCell<Watch>,
    has_reported: Cell<bool>,
}

/// Blocks until all ranks have called it with the same `name`. `start` makes the first collective, whose failure is
/// reported to the other ranks like any other here.
pub fn connect<T>(
    store: &dyn Store,
    name: &str,
    member: Membership,
    network: &Network,
    start: impl FnOnce(Endpoint, Option<Uninherited<Connector>>) -> Result<T>,
) -> Result<T> {
    let keys_of = |name| StoreKeys::new(store, format!("bucketline/{name}"));
    let group = (name != GROUP).then(|| keys_of(GROUP));
    let open_slots = |file| Slots::open(file, member.rank, Topology::one_host(member.size), process_identity());
    let in_progress = RendezvousInProgress::begin(name);
    if member.size == 1 {
        let slots = open_slots(create_file(member)?)?;
        let activity = in_progress.finish(&slots.header, 0, 0);
        return start(Endpoint::new(slots, activity, member.timeout, None), None);
    }
    let store_id = store_id(&keys_of(""), member, group.is_none())?;
    let (keys, (probe, watch, has_reported)) = (keys_of(name), Default::default());
    let rendezvous = Rendezvous { keys, group, member, network, probe, store_id, in_progress, watch, has_reported };
    let found = if member.rank == 0 { rendezvous.announce() } else { rendezvous.find_rank_0() };
    let (announcement, place) = found.map_err(|error| rendezvous.report_failure(error))?;
    let (end, connector) = match place {
        Place::WithRank0(FileGrant { file, spans_hosts: false }) => {
            let slots = open_slots(file)?;
            let activity = rendezvous.finish(&slots.header, &announcement);
            (Endpoint::new(slots, activity, member.timeout, None), None)
        }
        place => {
            let (end, connector) =
                rendezvous.join_hosts(&announcement, place).map_err(|error| rendezvous.report_failure(error))?;
            (end, Some(connector))
        }
    };
    let header = Arc::clone(end.header());
    let started = start(end, connector).map_err(|error| rendezvous.report_failure(error))?;
    if name == GROUP {
        group::register(announcement.id, &header);
    }
    Ok(started)
}

impl<'a> Rendezvous<'a> {
    /// Begins the port probe of the attempt `id`, unless it has begun.
    fn probe(&self, id: &Secret) -> RefMut<'_, PortProbe<'a>> {
        let begin = || PortProbe::new(self.keys.of_attempt(id), self.member.rank);
        RefMut::map(self.probe.borrow_mut(), |probe| probe.get_or_insert_with(begin))
    }

    fn finish(&self, header: &Arc<SharedHeader>, announcement: &Announcement) -> Arc<Activity> {
        self.watch.take();
        self.in_progress.finish(header, digest(&announcement.id), announcement.store_id)
    }

    /// Fails if another rank is known to have died or given up, or waits for this one elsewhere. That is reported while
    /// this rank's sockets are still open, so that whoever sees them close finds the cause.
    fn check(&self) -> Result<()> {
        self.look_for_failure().map_err(|error| self.report_failure(error))
    }

    fn look_for_failure(&self) -> Result<()> {
        let blocked = self.store_id.map(|store| self.in_progress.blocked_in(store));
        if let Some(deadlock) = blocked.and_then(|call| self.watch.borrow_mut().wait_in(call)) {
            return Err(Error::Peer { call: FORMING.into(), cause: deadlock.text });
        }
        self.group.as_ref().map_or(Ok(()), |keys| group::check(keys, self.member))?;
        self.probe.borrow_mut().as_mut().map_or(Ok(()), PortProbe::check)
    }

    /// Tells the other ranks that this one gives up, if they can know of it.
    fn report_failure(&self, error: Error) -> Error {
        match &*self.probe.borrow() {
            Some(probe) if !self.has_reported.replace(true) => probe.attempt.report_failure(self.member.rank, error),
            _ => error,
        }
    }

    /// A follower that has hung up may only have been the first to hear of a failure, which is then the error.
    fn unless_explained<T>(&self, outcome: Result<T>) -> Result<T> {
        if matches!(outcome, Err(Error::Peer { .. })) {
            self.check()?;
        }
        outcome
    }

    fn announce(&self) -> Result<(Announcement, Place)> {
        let file = create_file(self.member)?;
        let passwords = Passwords { follower: secret()?, leader: secret()? };
        let store_id = self.store_id.unwrap_or_default();
        let announcement = Announcement { release: RELEASE.into(), id: secret()?, passwords, key: secret()?, store_id };
        let mut server = FileServer::open(&self.server_name(&announcement.id), passwords, self.member)?;
        self.keys.post("", &announcement)?;

        let (attempt, mut ids) = (self.keys.of_attempt(&announcement.id), BTreeMap::new());
        let mut outcome = self.await_ranks(&announcement.id, &mut server, &mut ids);
        let spans_hosts = !ids.is_empty();
        if spans_hosts {
            outcome = outcome.and_then(|()| self.probe(&announcement.id).open_port(self.network));
            outcome = outcome.map_err(|error| self.report_failure(error));
            let failure = outcome.as_ref().err().map(Error::to_string);
            outcome = outcome.and(attempt.post("remote-ranks", &RemoteRanks { ids, failure }));
        }
        let grant = server.close(outcome.map(|()| FileGrant { file, spans_hosts }))?;
        Ok((announcement, Place::WithRank0(grant)))
    }

    /// Waits until each rank has connected to the `server` or has registered. A registration's id goes into `ids`.
    fn await_ranks(&self, id: &Secret, server: &mut FileServer, ids: &mut BTreeMap<usize, Secret>) -> Result<()> {
        let (size, mut deadline) = (self.member.size, Deadline::new(self.member.timeout));
        let (attempt, mut unanswered, mut needs_prober) = (self.keys.of_attempt(id), Vec::new(), true);
        loop {
            let is_missing = |rank: &usize| !server.has_connected(*rank) && !ids.contains_key(rank);
            let missing: Vec<usize> = (0..size).filter(is_missing).collect();
            if missing.is_empty() {
                return self.unless_explained(server.check_still_waiting());
            }
            deadline.check(FORMING, |within| format!("{} did not join {within}", name_ranks(&missing)))?;
            for rank in unanswered.drain(..) {
                self.probe(id).open_port(self.network)?;
                self.probe(id).watch(rank);
                let answer = Answer { registration: ids[&rank], probes_rank_0: std::mem::take(&mut needs_prober) };
                attempt.post(&format!("answer/{rank}"), &answer)?;
            }
            if self.unless_explained(server.accept_one(attempt.pause()))? {
                continue;
            }
            attempt.check()?;
            self.check()?;
            for rank in missing {
                let Some(registration) = attempt.read::<Registration>(&format!("registration/{rank}"))? else {
                    continue;
                };
                ids.insert(rank, registration.id);
                unanswered.push(rank);
                if registration.size != size {
                    let fault = format!("rank 0 expects {size} ranks, rank {rank} expects {}", registration.size);
                    return Err(Error::Invalid(format!("{FORMING}: {fault}")));
                }
            }
        }
    }

    fn find_rank_0(&self) -> Result<(Announcement, Place)> {
        let Membership { rank, size, timeout } = self.member;
        let mut deadline = Deadline::new(timeout.saturating_add(GRACE));
        let mut keep_waiting = || {
            self.check()?;
            deadline.check(FORMING, |within| {
                let cause = self.last_failure().map(|failure| format!("; in its last attempt, {failure}"));
                format!("rank 0 did not answer {within}{}", cause.unwrap_or_default())
            })
        };
        // The announcement that this rank has registered for, with the registration's id and this rank's server.
        let mut registered: Option<(Secret, Secret, FileServer)> = None;
        loop {
            if let Some(announcement) = self.read_announcement()? {
                let Announcement { id, passwords, .. } = announcement;
                let attempt = self.keys.of_attempt(&id);
                if let Some((_, own_id, server)) = registered.take().filter(|(answered, ..)| *answered == id) {
                    match attempt
                        .read::<RemoteRanks>("remote-ranks")?
                        .filter(|remote| remote.ids.get(&rank) == Some(&own_id))
                    {
                        Some(RemoteRanks { failure: Some(text), .. }) => {
                            return Err(Error::System(format!("rank 0 reports: {text}")));
                        }
                        Some(remote) => return Ok((announcement, Place::Elsewhere(server, remote))),
                        None => registered = Some((id, own_id, server)),
                    }
                    self.look_for_answer(&id, &own_id)?;
                } else {
                    // Any earlier attempt is over.
                    self.probe.take();
                    if let Some(request) = FileRequest::send(&self.server_name(&id), 0, passwords, self.member)? {
                        let granted = request.wait(&mut keep_waiting);
                        // Rank 0 hangs up on a rank that it has not heard yet if another has failed.
                        if let Err(Error::Peer { .. }) = granted
                            && let Ok(Some(first)) = attempt.read_failure()
                        {
                            return Err(first);
                        }
                        if let Some(grant) = granted? {
                            return Ok((announcement, Place::WithRank0(grant)));
                        }
                    } else {
                        let own_id = secret()?;
                        registered =
                            Some((id, own_id, FileServer::open(&self.server_name(&own_id), passwords, self.member)?));
                        attempt.post(&format!("registration/{rank}"), &Registration { id: own_id, size })?;
                    }
                }
            }
            keep_waiting()?;
            thread::sleep(self.keys.pause());
        }
    }

    /// A rank that comes after rank 0 has given up cannot tell that attempt from an earlier run's, and so waits for another.
    fn last_failure(&self) -> Option<Error> {
        self.keys.of_attempt(&self.read_announcement().ok()??.id).check().err()
    }

    /// No port is opened before an answer, since a rank of a job on one host may register for an old announcement.
    fn look_for_answer(&self, id: &Secret, registration: &Secret) -> Result<()> {
        if self.probe.borrow().is_some() {
            return Ok(());
        }
        let answer = self.keys.of_attempt(id).read::<Answer>(&format!("answer/{}", self.member.rank))?;
        let Some(answer) = answer.filter(|answer| answer.registration == *registration) else { return Ok(()) };
        if answer.probes_rank_0 {
            self.probe(id).watch(0);
        }
        self.probe(id).open_port(self.network)
    }

    /// Refuses one from another release, and tells rank 0 so.
    fn read_announcement(&self) -> Result<Option<Announcement>> {
        match self.keys.read::<(String, Secret)>("")? {
            None => Ok(None),
            Some((release, _)) if release == RELEASE => self.keys.read(""),
            Some((release, id)) => {
                let rank = self.member.rank;
                let text = format!(
                    "{FORMING}: rank 0 and rank {rank} run different releases of bucketline, {release} and {RELEASE}"
                );
                Err(self.keys.of_attempt(&id).report_failure(rank, Error::Invalid(text)))
            }
        }
    }

    /// Ranks with different labels for their host look for different file servers, and so never find each other's.
    fn server_name(&self, id: &Secret) -> String {
        format!("bucketline-{:032x}-{:016x}", u128::from_le_bytes(*id), digest(&self.network.host))
    }
}

fn create_file(member: Membership) -> Result<SharedFile> {
    SharedFile::create(file_len(member.size))
}

/// Rank 0 makes one if there is none, and for a new group, which may have other members than the store's last.
fn store_id(keys: &StoreKeys<'_>, member: Membership, is_new_group: bool) -> Result<Option<u64>> {
    let key = format!("store-id/{}", member.size);
    match if is_new_group { None } else { keys.read(&key)? } {
        None if member.rank == 0 => {
            let id = digest(&secret()?);
            keys.post(&key, &id).map(|()| Some(id))
        }
        known => Ok(known),
    }
}

fn digest(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// The random part tells containers apart, and the process id tells forks apart.
fn process_identity() -> u64 {
    static RANDOM: LazyLock<u64> = LazyLock::new(|| getrandom::u64().unwrap_or_default());
    *RANDOM ^ (u64::from(process::id()) << 1)
}
