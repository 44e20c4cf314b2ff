//! The channel named "group" already knows who has died, when its ranks meet again in its store under another name.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::notices::Notices;
use crate::error::FORMING;
use crate::secret::Secret;
use crate::shm::{Board, Fate};
use crate::whereabouts::describe_gone;
use crate::{Error, Membership, Result};

/// This process's groups, each with the id of its invitation.
static GROUPS: Mutex<Vec<(Secret, Weak<Board>)>> = Mutex::new(Vec::new());

pub fn register(id: Secret, board: &Arc<Board>) {
    let mut groups = GROUPS.lock();
    groups.retain(|(_, board)| board.strong_count() > 0);
    groups.push((id, Arc::downgrade(board)));
}

/// Fails if the group that last met under `notices` has lost a rank. The store is read only if some group has.
pub fn check(notices: &Notices<'_>, member: Membership) -> Result<()> {
    let groups: Vec<_> = GROUPS.lock().iter().filter_map(|(id, board)| Some((*id, board.upgrade()?))).collect();
    for (id, board) in groups.iter().filter(|(_, board)| (board.rank, board.size) == (member.rank, member.size)) {
        let is_lost = |&rank: &usize| rank != board.rank && board.end_of(rank).is_some_and(|fate| fate != Fate::Left);
        let lost: Vec<usize> = (0..board.size).filter(is_lost).collect();
        if !lost.is_empty() && notices.read::<(String, Secret)>("")?.is_some_and(|(_, latest)| latest == *id) {
            return Err(Error::Peer { call: FORMING.into(), cause: describe_gone(board, &lost) });
        }
    }
    Ok(())
}
