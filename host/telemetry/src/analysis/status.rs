//! Who waits for whom.

use bucketline_core::name_ranks;
use schemars::JsonSchema;
use serde::Serialize;

use super::words::{capitalised, duration};

/// Ranks wait for each other a little in every step.
const STALLED_AFTER_US: u64 = 3_000_000;

/// Who waits for whom.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Status {
    /// Whether some rank has waited long for another, gave up or is dead.
    pub stalled: bool,
    text: String,
    ranks: Vec<RankStatus>,
}

/// What a rank is doing, as far as the others can tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum RankState {
    /// It is in no collective, or in one that all its ranks have reached.
    Working,
    /// It is in a collective that some rank has not reached.
    Waiting,
    /// It left a collective unfinished, after a timeout, an interrupt or an error.
    GaveUp,
    /// It left the group in good order.
    Left,
    /// Its process ended without leaving, or its host cannot be reached.
    Dead,
}

/// Where one rank is now.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct RankStatus {
    /// The rank.
    pub rank: usize,
    /// What it is doing.
    pub state: RankState,
    /// The last collective that it entered, such as "barrier #88".
    pub place: String,
    /// How long ago it entered that.
    pub since_us: u64,
}

impl Status {
    /// `observations` has one for each rank in rank order, or none if no job is running.
    pub(crate) fn of(observations: Vec<RankStatus>) -> Self {
        let named = |state| {
            let ranks = Vec::from_iter((0..observations.len()).filter(|&rank| observations[rank].state == state));
            (!ranks.is_empty()).then(|| name_ranks(&ranks))
        };
        let failures = [
            named(RankState::Dead).map(|ranks| format!("{ranks} died or cannot be reached.")),
            named(RankState::GaveUp).map(|ranks| format!("{ranks} gave up after a timeout, an interrupt or an error.")),
        ];
        let mut sentences = Vec::from_iter(failures.into_iter().flatten().chain(long_wait(&observations)));
        let stalled = !sentences.is_empty();
        sentences.extend(named(RankState::Left).map(|ranks| format!("{ranks} left the group.")));
        if sentences.is_empty() {
            sentences.push(if observations.is_empty() { "no job is running." } else { "no rank is held up." }.into());
        }
        let text = Vec::from_iter(sentences.into_iter().map(capitalised)).join(" ");
        Self { stalled, text, ranks: observations }
    }
}

fn long_wait(observations: &[RankStatus]) -> Option<String> {
    let (waiting, others): (Vec<_>, Vec<_>) =
        (0..observations.len()).partition(|&rank| observations[rank].state == RankState::Waiting);
    let longest = waiting.iter().map(|&rank| &observations[rank]).max_by_key(|observation| observation.since_us);
    let longest = longest.filter(|observation| observation.since_us >= STALLED_AFTER_US)?;
    let (verb, time) = (if waiting.len() == 1 { "has" } else { "have" }, duration(longest.since_us as f64));
    let wait = format!("{} {verb} waited {time}", name_ranks(&waiting));
    let place = &longest.place;
    let Some(&first) = others.first() else {
        let elsewhere = observations.iter().enumerate().find(|(_, observation)| observation.place != *place);
        let elsewhere = elsewhere.map(|(rank, other)| format!(", but rank {rank} in {}", other.place));
        return Some(format!("{wait} for each other: some in {place}{}.", elsewhere.unwrap_or_default()));
    };
    let last_seen = Some(&observations[first].place).filter(|place| !place.is_empty());
    let last_seen = last_seen.map(|place| format!(" Rank {first} was last in {place}.")).unwrap_or_default();
    Some(format!("{wait} for {} in {place}.{last_seen}", name_ranks(&others)))
}

#[cfg(test)]
mod tests {
    use super::RankState::{self, Dead, Left, Waiting, Working};
    use super::{RankStatus, Status};

    fn status(ranks: &[(RankState, &str, u64)]) -> (bool, String) {
        let observation = |(rank, &(state, place, seconds)): (_, &(_, &str, u64))| RankStatus {
            rank,
            state,
            place: place.into(),
            since_us: seconds * 1_000_000,
        };
        let status = Status::of(ranks.iter().enumerate().map(observation).collect());
        (status.stalled, status.text)
    }

    #[test]
    fn a_long_wait_names_both_sides() {
        let text = "Rank 0 and rank 2 have waited 41 s for rank 1 in close. Rank 1 was last in barrier #8.";
        assert_eq!(
            status(&[(Waiting, "close", 40), (Working, "barrier #8", 50), (Waiting, "close", 41)]),
            (true, text.into())
        );
    }

    #[test]
    fn ranks_in_different_collectives_wait_for_each_other() {
        let text = "Rank 0 and rank 1 have waited 20 s for each other: some in close, but rank 1 in barrier #8.";
        assert_eq!(status(&[(Waiting, "close", 20), (Waiting, "barrier #8", 19)]), (true, text.into()));
    }

    #[test]
    fn neither_a_short_wait_nor_long_work_nor_leaving_is_a_stall() {
        assert_eq!(status(&[(Waiting, "close", 2), (Working, "close", 900)]), (false, "No rank is held up.".into()));
        assert_eq!(status(&[(Working, "close", 9), (Left, "close", 9)]), (false, "Rank 1 left the group.".into()));
    }

    #[test]
    fn a_death_is_a_stall_at_once() {
        let text = "Rank 1 died or cannot be reached.";
        assert_eq!(status(&[(Waiting, "close", 0), (Dead, "close", 0)]), (true, text.into()));
    }
}
