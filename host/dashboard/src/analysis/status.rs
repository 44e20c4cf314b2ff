//! Who waits for whom.

use std::time::Duration;

use bucketline_collectives::name_ranks;
use bucketline_collectives::{RankObservation, RankState};
use serde::Serialize;

use super::words::{capitalised, duration};

/// Ranks wait for each other a little in every step.
const STALLED_AFTER: Duration = Duration::from_secs(3);

#[derive(Debug, Serialize)]
pub(crate) struct Status {
    pub(crate) stalled: bool,
    text: String,
    ranks: Vec<RankStatus>,
}

#[derive(Debug, Serialize)]
struct RankStatus {
    rank: usize,
    state: RankState,
    place: String,
    since_us: u64,
}

impl Status {
    /// `observations` has one for each rank, or none if no job is running.
    pub(crate) fn of(observations: &[RankObservation]) -> Self {
        let named = |state| {
            let ranks = Vec::from_iter((0..observations.len()).filter(|&rank| observations[rank].state == state));
            (!ranks.is_empty()).then(|| name_ranks(&ranks))
        };
        let failures = [
            named(RankState::Dead).map(|ranks| format!("{ranks} died or cannot be reached.")),
            named(RankState::GaveUp).map(|ranks| format!("{ranks} gave up after a timeout, an interrupt or an error.")),
        ];
        let mut sentences = Vec::from_iter(failures.into_iter().flatten().chain(long_wait(observations)));
        let stalled = !sentences.is_empty();
        sentences.extend(named(RankState::Left).map(|ranks| format!("{ranks} left the group.")));
        if sentences.is_empty() {
            sentences.push(if observations.is_empty() { "no job is running." } else { "no rank is held up." }.into());
        }
        let rank = |(rank, RankObservation { state, place, since, .. }): (usize, &RankObservation)| RankStatus {
            rank,
            state: *state,
            place: place.clone(),
            since_us: since.as_micros() as u64,
        };
        let text = Vec::from_iter(sentences.into_iter().map(capitalised)).join(" ");
        Self { stalled, text, ranks: observations.iter().enumerate().map(rank).collect() }
    }
}

fn long_wait(observations: &[RankObservation]) -> Option<String> {
    let (waiting, others): (Vec<_>, Vec<_>) =
        (0..observations.len()).partition(|&rank| observations[rank].state == RankState::Waiting);
    let longest = waiting.iter().map(|&rank| &observations[rank]).max_by_key(|observation| observation.since);
    let longest = longest.filter(|observation| observation.since >= STALLED_AFTER)?;
    let (verb, time) = (if waiting.len() == 1 { "has" } else { "have" }, duration(longest.since.as_micros() as f64));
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
    use std::time::Duration;

    use bucketline_collectives::RankObservation;
    use bucketline_collectives::RankState::{self, Dead, Left, Waiting, Working};

    use super::Status;

    fn status(ranks: &[(RankState, &str, u64)]) -> (bool, String) {
        let observation = |&(state, place, s): &(_, &str, _)| RankObservation {
            state,
            place: place.into(),
            since: Duration::from_secs(s),
        };
        let status = Status::of(&Vec::from_iter(ranks.iter().map(observation)));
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
