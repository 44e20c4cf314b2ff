//! The channel named "group" already knows who has died, when its ranks connect again in its store under another name.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::keys::StoreKeys;
use crate::error::FORMING;
use crate::last_seen::describe_gone;
use crate::secret::Secret;
use crate::shm::{RankEvent, SharedHeader};
use crate::{Error, Membership, Result};

/// This process's groups, each with the id of its announcement.
static GROUPS: Mutex<Vec<(Secret, Weak<SharedHeader>)>> = Mutex::new(Vec::new());

pub fn register(id: Secret, header: &Arc<SharedHeader>) {
    let mut groups = GROUPS.lock();
    groups.retain(|(_, header)| header.strong_count() > 0);
    groups.push((id, Arc::downgrade(header)));
}

/// Fails if the group that last connected under `keys` has lost a rank. The store is read only if some group has.
pub fn check(keys: &StoreKeys<'_>, member: Membership) -> Result<()> {
    let groups: Vec<_> = GROUPS.lock().iter().filter_map(|(id, header)| Some((*id, header.upgrade()?))).collect();
    for (id, header) in groups.iter().filter(|(_, header)| (header.rank, header.size) == (member.rank, member.size)) {
        let is_lost =
            |&rank: &usize| rank != header.rank && header.end_of(rank).is_some_and(|event| event != RankEvent::Left);
        let lost: Vec<usize> = (0..header.size).filter(is_lost).collect();
        if !lost.is_empty() && keys.read::<(String, Secret)>("")?.is_some_and(|(_, latest)| latest == *id) {
            return Err(Error::Peer { call: FORMING.into(), cause: describe_gone(header, &lost) });
        }
    }
    Ok(())
}
