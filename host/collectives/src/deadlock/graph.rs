//! Decides from the processes' stalls which of them can never go on, and words that.

use std::collections::{BTreeMap, BTreeSet};

use bucketline_core::name_ranks;
use serde::{Deserialize, Serialize};

const MOST_CALLS_NAMED: usize = 4;

/// How many calls a process has begun on a channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    /// The same on all of the channel's ranks.
    pub channel: u64,
    pub calls: u64,
}

/// A call that waits for other ranks. It cannot end before all of them have reached its position.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BlockedCall {
    pub position: Position,
    /// Such as "barrier #7 on group 0".
    pub place: String,
}

/// What a waiting process says of itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stall {
    /// In its largest channel.
    pub rank: usize,
    /// What its threads wait in. The end of any one lets it go on.
    pub calls: Vec<BlockedCall>,
    /// Channels on which it has nothing queued or running.
    pub idle: Vec<Position>,
    /// A thread that does not wait, and so may still make any call.
    pub active_thread: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Deadlock {
    /// Those with a call that can never end.
    pub channels: Vec<u64>,
    pub text: String,
}

/// The deadlock that the process `own` is in or waits for, if there is one. `stalls` are by process.
pub fn find(mut stalls: BTreeMap<u64, Stall>, own: u64) -> Option<Deadlock> {
    stalls.retain(|_, stall| stall.active_thread.is_none() && !stall.calls.is_empty());
    while stalls.contains_key(&own) {
        let mut least_calls = BTreeMap::new();
        for idle in stalls.values().flat_map(|stall| &stall.idle) {
            let least = least_calls.entry(idle.channel).or_insert(idle.calls);
            *least = idle.calls.min(*least);
        }
        let is_held_up = |BlockedCall { position, .. }: &BlockedCall| {
            least_calls.get(&position.channel).is_some_and(|&least| least < position.calls)
        };
        let before = stalls.len();
        stalls.retain(|_, stall| stall.calls.iter().all(is_held_up));
        if stalls.len() == before {
            let mut stalls: Vec<Stall> = stalls.into_values().collect();
            stalls.sort_by_key(|stall| stall.rank);
            return Some(describe(&stalls));
        }
    }
    None
}

fn describe(stalls: &[Stall]) -> Deadlock {
    let mut waiters: Vec<(&BlockedCall, Vec<usize>)> = Vec::new();
    for (rank, call) in stalls.iter().flat_map(|stall| stall.calls.iter().map(|call| (stall.rank, call))) {
        match waiters.iter_mut().find(|(known, _)| *known == call) {
            Some((_, ranks)) => ranks.push(rank),
            None => waiters.push((call, vec![rank])),
        }
    }
    let clause = |(BlockedCall { position, place }, ranks): &(&BlockedCall, Vec<usize>)| {
        let is_behind = |idle: &Position| idle.channel == position.channel && idle.calls < position.calls;
        let awaited: Vec<_> =
            stalls.iter().filter(|stall| stall.idle.iter().any(is_behind)).map(|stall| stall.rank).collect();
        let verb = if ranks.len() == 1 { "waits" } else { "wait" };
        format!("{} {verb} for {} in {place}", name_ranks(ranks), name_ranks(&awaited))
    };
    let mut clauses: Vec<String> = waiters.iter().take(MOST_CALLS_NAMED).map(clause).collect();
    if waiters.len() > MOST_CALLS_NAMED {
        clauses.push("others wait elsewhere".into());
    }
    let channels: BTreeSet<u64> = waiters.iter().map(|(call, _)| call.position.channel).collect();
    let text = format!(
        "deadlock: {}. The ranks are out of step; look for a forward, a backward or a collective that some of them \
         skip, or run in another order",
        clauses.join("; ")
    );
    Deadlock { channels: channels.into_iter().collect(), text }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each process waits in the first call of some channels, and has begun none on others.
    fn stalls(processes: &[(&[u64], &[u64])]) -> BTreeMap<u64, Stall> {
        let call =
            |&channel: &u64| BlockedCall { position: Position { channel, calls: 1 }, place: channel.to_string() };
        let stall = |(rank, (waits, idle)): (usize, &(&[u64], &[u64]))| {
            let idle = idle.iter().map(|&channel| Position { channel, calls: 0 }).collect();
            (rank as u64, Stall { rank, calls: waits.iter().map(call).collect(), idle, active_thread: None })
        };
        processes.iter().enumerate().map(stall).collect()
    }

    #[test]
    fn a_cycle_includes_those_who_wait_for_it_and_no_others() {
        let all = stalls(&[(&[1], &[2, 3]), (&[2], &[1]), (&[3], &[]), (&[4], &[1])]);
        let found = find(all.clone(), 2).unwrap();
        assert_eq!(found.channels, [1, 2, 3]);
        assert!(found.text.contains("rank 0 waits for rank 1 in 1; rank 1 waits for rank 0 in 2; rank 2 waits for"));
        assert!(find(all, 3).is_none());
    }

    #[test]
    fn a_chain_that_ends_at_a_working_process_is_none() {
        assert!(find(stalls(&[(&[1], &[]), (&[2], &[1]), (&[3], &[2])]), 0).is_none());
    }

    #[test]
    fn one_thread_that_can_go_on_frees_its_process() {
        assert!(find(stalls(&[(&[1], &[2]), (&[2, 3], &[1])]), 0).is_none());
    }

    #[test]
    fn a_process_that_has_begun_a_call_does_not_hold_it_up() {
        let mut all = stalls(&[(&[1], &[2]), (&[2], &[1])]);
        all.entry(1).and_modify(|stall| stall.idle[0].calls = 1);
        assert!(find(all, 0).is_none());
    }
}
