//! How the ranks of a channel find each other.
//!
//! Rank 0 opens a door and puts an invitation in the store. The ranks that can reach the door share its host; if that
//! is all of them, the meeting is over and no port is opened. The others leave a card in the store, rank 0 answers with
//! a roster of the cards, and the meeting goes on in [`hosts`].
//!
//! An invitation from an earlier group or run names a door that is gone, and its roster lacks the random id on the new
//! card. So a rank reads the invitation again until it gets through the door or finds itself on the roster.
//! While ranks are missing, rank 0 answers each card by itself, so that a [`vigil`] can begin.

mod group;
mod hosts;
mod notices;
mod vigil;

use std::cell::{RefCell, RefMut};
use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, LazyLock};
use std::time::Duration;
use std::{process, thread};

use bucketline_core::name_ranks;
use serde::{Deserialize, Serialize};

use self::notices::Notices;
use self::vigil::Vigil;
use crate::deadlock::{Activity, GROUP, MeetingInProgress, Watch};
use crate::endpoint::Endpoint;
use crate::error::FORMING;
use crate::net::{Switchboard, Uninherited};
use crate::patience::Patience;
use crate::secret::{Secret, secret};
use crate::shm::{Admission, Board, Door, Knock, Passwords, SharedFile, Slots, file_len};
use crate::topology::Topology;
use crate::{Error, Membership, Network, Result, Store};

const RELEASE: &str = env!("CARGO_PKG_VERSION");
/// How much longer than rank 0 the others wait, so that they hear from it who was missing.
const GRACE: Duration = Duration::from_secs(1);

/// Its first two fields keep their places in every release.
#[derive(Serialize, Deserialize)]
struct Invitation {
    release: String,
    /// Names this attempt, and rank 0's door.
    id: Secret,
    passwords: Passwords,
    /// What a peer proves on the network.
    key: Secret,
    store_id: u64,
}

#[derive(Serialize, Deserialize)]
struct Card {
    /// Names the rank's own door.
    id: Secret,
    size: usize,
}

#[derive(Serialize, Deserialize)]
struct Answer {
    card: Secret,
    is_witness: bool,
}

#[derive(Serialize, Deserialize)]
struct Roster {
    /// Of the ranks that are not on rank 0's host.
    ids: BTreeMap<usize, Secret>,
    failure: Option<String>,
}

/// Where the first part of the meeting leaves a rank.
enum Place {
    WithRank0(Admission),
    Elsewhere(Door, Roster),
}

struct Meeting<'a> {
    notices: Notices<'a>,
    /// Those of the group, unless it is the group that meets.
    group: Option<Notices<'a>>,
    member: Membership,
    network: &'a Network,
    /// From when this rank knows that the attempt is a present one, and among several hosts.
    vigil: RefCell<Option<Vigil<'a>>>,
    /// The same in all meetings of one group. A rank other than 0 may come before there is one.
    store_id: Option<u64>,
    in_progress: MeetingInProgress<'a>,
    watch: RefCell<Watch>,
}

/// Blocks until all ranks have called it with the same `name`. `start` makes the first collective, whose failure is
/// reported to the other ranks like any other here.
pub fn meet<T>(
    store: &dyn Store,
    name: &str,
    member: Membership,
    network: &Network,
    start: impl FnOnce(Endpoint, Option<Uninherited<Switchboard>>) -> Result<T>,
) -> Result<T> {
    let notices_of = |name| Notices::new(store, format!("bucketline/{name}"));
    let group = (name != GROUP).then(|| notices_of(GROUP));
    let open_board = |file| Slots::open(file, member.rank, Topology::one_host(member.size), process_identity());
    let in_progress = MeetingInProgress::begin(name);
    if member.size == 1 {
        let slots = open_board(create_file(member)?)?;
        let activity = in_progress.finish(&slots.board, 0, 0);
        return start(Endpoint::new(slots, activity, member.timeout, None), None);
    }
    let store_id = store_id(&notices_of(""), member, group.is_none())?;
    let (vigil, watch) = Default::default();
    let meeting = Meeting { notices: notices_of(name), group, member, network, vigil, store_id, in_progress, watch };
    let (invitation, place) =
        if member.rank == 0 { meeting.invite() } else { meeting.attend().map_err(|error| meeting.complain(error)) }?;
    let (end, switchboard) = match place {
        Place::WithRank0(Admission { file, spans_hosts: false }) => {
            let slots = open_board(file)?;
            let activity = meeting.finish(&slots.board, &invitation);
            (Endpoint::new(slots, activity, member.timeout, None), None)
        }
        place => {
            let (end, switchboard) = meeting.join_hosts(&invitation, place).map_err(|error| meeting.complain(error))?;
            (end, Some(switchboard))
        }
    };
    let board = Arc::clone(end.board());
    let started = start(end, switchboard).map_err(|error| meeting.complain(error))?;
    if name == GROUP {
        group::register(invitation.id, &board);
    }
    Ok(started)
}

impl<'a> Meeting<'a> {
    /// Begins the vigil of the attempt `id`, unless it has begun.
    fn vigil(&self, id: &Secret) -> RefMut<'_, Vigil<'a>> {
        let begin = || Vigil::new(self.notices.of_attempt(id), self.member.rank);
        RefMut::map(self.vigil.borrow_mut(), |vigil| vigil.get_or_insert_with(begin))
    }

    fn finish(&self, board: &Arc<Board>, invitation: &Invitation) -> Arc<Activity> {
        self.watch.take();
        self.in_progress.finish(board, digest(&invitation.id), invitation.store_id)
    }

    /// Fails if another rank is known to have died or given up, or waits for this one elsewhere.
    fn check(&self) -> Result<()> {
        let blocked = self.store_id.map(|store| self.in_progress.blocked_in(store));
        if let Some(deadlock) = blocked.and_then(|call| self.watch.borrow_mut().wait_in(call)) {
            return Err(Error::Peer { call: FORMING.into(), cause: deadlock.text });
        }
        self.group.as_ref().map_or(Ok(()), |notices| group::check(notices, self.member))?;
        self.vigil.borrow_mut().as_mut().map_or(Ok(()), Vigil::check)
    }

    /// Tells the other ranks that this one gives up, if they can know of it.
    fn complain(&self, error: Error) -> Error {
        match &*self.vigil.borrow() {
            Some(vigil) => vigil.attempt.complain(self.member.rank, error),
            None => error,
        }
    }

    fn invite(&self) -> Result<(Invitation, Place)> {
        let file = create_file(self.member)?;
        let passwords = Passwords { guest: secret()?, leader: secret()? };
        let store_id = self.store_id.unwrap_or_default();
        let invitation = Invitation { release: RELEASE.into(), id: secret()?, passwords, key: secret()?, store_id };
        let mut door = Door::open(&self.door_name(&invitation.id), passwords, self.member)?;
        self.notices.post("", &invitation)?;

        let (attempt, mut ids) = (self.notices.of_attempt(&invitation.id), BTreeMap::new());
        let mut outcome = self.call_the_roll(&invitation.id, &mut door, &mut ids);
        let spans_hosts = !ids.is_empty();
        if spans_hosts {
            outcome = outcome.and_then(|()| self.vigil(&invitation.id).announce(self.network));
            let failure = outcome.as_ref().err().map(Error::to_string);
            outcome = outcome.and(attempt.post("roster", &Roster { ids, failure }));
        }
        let admission = door.close(outcome.map(|()| Admission { file, spans_hosts }))?;
        Ok((invitation, Place::WithRank0(admission)))
    }

    /// Waits until each rank has come to the `door` or has left a card, whose id goes into `ids`.
    fn call_the_roll(&self, id: &Secret, door: &mut Door, ids: &mut BTreeMap<usize, Secret>) -> Result<()> {
        let (size, mut patience) = (self.member.size, Patience::new(self.member.timeout));
        let (attempt, mut unanswered, mut needs_witness) = (self.notices.of_attempt(id), Vec::new(), true);
        loop {
            let is_missing = |rank: &usize| !door.has_seated(*rank) && !ids.contains_key(rank);
            let missing: Vec<usize> = (0..size).filter(is_missing).collect();
            if missing.is_empty() {
                return door.check_still_waiting();
            }
            patience.check(FORMING, |within| format!("{} did not join {within}", name_ranks(&missing)))?;
            for rank in unanswered.drain(..) {
                self.vigil(id).announce(self.network)?;
                self.vigil(id).watch(rank);
                let answer = Answer { card: ids[&rank], is_witness: std::mem::take(&mut needs_witness) };
                attempt.post(&format!("answer/{rank}"), &answer)?;
            }
            if door.attend(attempt.pause())? {
                continue;
            }
            attempt.check()?;
            self.check()?;
            for rank in missing {
                let Some(card) = attempt.read::<Card>(&format!("card/{rank}"))? else { continue };
                ids.insert(rank, card.id);
                unanswered.push(rank);
                if card.size != size {
                    let fault = format!("rank 0 expects {size} ranks, rank {rank} expects {}", card.size);
                    return Err(Error::Invalid(format!("{FORMING}: {fault}")));
                }
            }
        }
    }

    fn attend(&self) -> Result<(Invitation, Place)> {
        let Membership { rank, size, timeout } = self.member;
        let mut patience = Patience::new(timeout.saturating_add(GRACE));
        let mut keep_waiting = || {
            self.check()?;
            patience.check(FORMING, |within| format!("rank 0 did not answer {within}"))
        };
        // The invitation that this rank has left a card for, with the card's id and door.
        let mut applied: Option<(Secret, Secret, Door)> = None;
        loop {
            if let Some(invitation) = self.read_invitation()? {
                let Invitation { id, passwords, .. } = invitation;
                let attempt = self.notices.of_attempt(&id);
                if let Some((_, own_id, door)) = applied.take().filter(|(answered, ..)| *answered == id) {
                    match attempt.read::<Roster>("roster")?.filter(|roster| roster.ids.get(&rank) == Some(&own_id)) {
                        Some(Roster { failure: Some(text), .. }) => {
                            return Err(Error::System(format!("rank 0 reports: {text}")));
                        }
                        Some(roster) => return Ok((invitation, Place::Elsewhere(door, roster))),
                        None => applied = Some((id, own_id, door)),
                    }
                    self.look_for_answer(&id, &own_id)?;
                } else {
                    // Any earlier attempt is over.
                    self.vigil.take();
                    if let Some(knock) = Knock::at(&self.door_name(&id), 0, passwords, self.member)? {
                        if let Some(admission) = knock.wait(&mut keep_waiting)? {
                            return Ok((invitation, Place::WithRank0(admission)));
                        }
                    } else {
                        let own_id = secret()?;
                        applied = Some((id, own_id, Door::open(&self.door_name(&own_id), passwords, self.member)?));
                        attempt.post(&format!("card/{rank}"), &Card { id: own_id, size })?;
                    }
                }
            }
            keep_waiting()?;
            thread::sleep(self.notices.pause());
        }
    }

    /// No port is opened before an answer, since a rank of a job on one host may leave a card for an old invitation.
    fn look_for_answer(&self, id: &Secret, card: &Secret) -> Result<()> {
        if self.vigil.borrow().is_some() {
            return Ok(());
        }
        let answer = self.notices.of_attempt(id).read::<Answer>(&format!("answer/{}", self.member.rank))?;
        let Some(answer) = answer.filter(|answer| answer.card == *card) else { return Ok(()) };
        if answer.is_witness {
            self.vigil(id).watch(0);
        }
        self.vigil(id).announce(self.network)
    }

    /// Refuses one from another release, and tells rank 0 so.
    fn read_invitation(&self) -> Result<Option<Invitation>> {
        match self.notices.read::<(String, Secret)>("")? {
            None => Ok(None),
            Some((release, _)) if release == RELEASE => self.notices.read(""),
            Some((release, id)) => {
                let rank = self.member.rank;
                let text = format!(
                    "{FORMING}: rank 0 and rank {rank} run different releases of bucketline, {release} and {RELEASE}"
                );
                Err(self.notices.of_attempt(&id).complain(rank, Error::Invalid(text)))
            }
        }
    }

    /// Ranks with different labels for their host look for different doors, and so never find each other's.
    fn door_name(&self, id: &Secret) -> String {
        format!("bucketline-{:032x}-{:016x}", u128::from_le_bytes(*id), digest(&self.network.host))
    }
}

fn create_file(member: Membership) -> Result<SharedFile> {
    SharedFile::create(file_len(member.size))
}

/// Rank 0 makes one if there is none, and for a new group, which may have other members than the store's last.
fn store_id(notices: &Notices<'_>, member: Membership, is_new_group: bool) -> Result<Option<u64>> {
    let key = format!("store-id/{}", member.size);
    match if is_new_group { None } else { notices.read(&key)? } {
        None if member.rank == 0 => {
            let id = digest(&secret()?);
            notices.post(&key, &id).map(|()| Some(id))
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
