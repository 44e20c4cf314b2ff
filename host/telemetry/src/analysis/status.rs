//! How a job is now: who waits for whom, whether steps still end, and what has failed.

use bucketline_core::name_ranks;
use schemars::JsonSchema;
use serde::Serialize;

use super::fault::FaultStatus;
use super::spread::median;
use super::words::{capitalised, duration};

/// Ranks wait for each other a little in every step.
const STALLED_AFTER_US: u64 = 3_000_000;
/// No step for this long is a stall, if it is also this many times the usual step time, and this many times the longest
/// that recurs, such as that of a step with an evaluation before it.
const MIN_STALLED_PAUSE_US: u64 = 5_000_000;
const STALLED_OVER_USUAL: f64 = 10.0;
const STALLED_OVER_RECURRING: f64 = 1.5;

/// How a job is now.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Status {
    /// Whether some rank has waited long for another, gave up or is dead, or no step has ended for unusually long.
    pub stalled: bool,
    text: String,
    ranks: Vec<RankStatus>,
    /// How long ago the last step ended; none before the first, and for a record.
    last_step_age_us: Option<u64>,
    /// Why the job cannot go on, as it was first seen.
    failure: Option<String>,
    fault: Option<FaultStatus>,
}

/// The time since the last step.
pub(crate) struct Pause {
    pub(crate) age_us: u64,
    /// The times of the recent steps.
    pub(crate) steps_us: Vec<u64>,
}

impl Pause {
    fn if_stalled(mut self) -> Option<String> {
        if self.age_us < MIN_STALLED_PAUSE_US {
            return None;
        }
        self.steps_us.sort_unstable();
        let (age_us, usual_us) = (self.age_us as f64, median(self.steps_us.iter().map(|&us| us as f64))?);
        let second_longest_us = *self.steps_us.iter().nth_back(1)? as f64;
        (age_us >= STALLED_OVER_USUAL * usual_us && age_us >= STALLED_OVER_RECURRING * second_longest_us).then(|| {
            format!(
                "no step has ended for {}, and one usually takes {}. A rank may hang outside bucketline, unless the job \
                is evaluating or saving.",
                duration(age_us),
                duration(usual_us)
            )
        })
    }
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
    /// `ranks` has one for each rank in rank order, or none if no job is running.
    pub(crate) fn of(
        ranks: Vec<RankStatus>,
        pause: Option<Pause>,
        failure: Option<String>,
        fault: Option<FaultStatus>,
    ) -> Self {
        let last_step_age_us = pause.as_ref().map(|pause| pause.age_us);
        let mut sentences = Vec::from_iter(losses(&ranks).chain(long_wait(&ranks)));
        if sentences.is_empty() {
            sentences.extend(pause.and_then(Pause::if_stalled));
        }
        let stalled = !sentences.is_empty();
        sentences.extend(departures(&ranks));
        if sentences.is_empty() {
            sentences.push(if ranks.is_empty() { "no job is running." } else { "no rank is held up." }.into());
        }
        Self { stalled, text: paragraph(sentences), ranks, last_step_age_us, failure, fault }
    }
}

/// Why the job cannot go on, if `ranks` show that.
pub(crate) fn failure_of(ranks: &[RankStatus]) -> Option<String> {
    losses(ranks).next().map(|_| paragraph(losses(ranks).chain(departures(ranks))))
}

fn paragraph(sentences: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(sentences.into_iter().map(capitalised)).join(" ")
}

fn named(ranks: &[RankStatus], state: RankState) -> Option<String> {
    let numbers = Vec::from_iter(ranks.iter().filter(|rank| rank.state == state).map(|rank| rank.rank));
    (!numbers.is_empty()).then(|| name_ranks(&numbers))
}

fn losses(ranks: &[RankStatus]) -> impl Iterator<Item = String> {
    let dead = named(ranks, RankState::Dead).map(|ranks| format!("{ranks} died or cannot be reached."));
    let gave_up = named(ranks, RankState::GaveUp);
    dead.into_iter().chain(gave_up.map(|ranks| format!("{ranks} gave up after a timeout, an interrupt or an error.")))
}

fn departures(ranks: &[RankStatus]) -> Option<String> {
    named(ranks, RankState::Left).map(|ranks| format!("{ranks} left the group."))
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
    use super::{Pause, RankStatus, Status};

    fn status(ranks: &[(RankState, &str, u64)]) -> (bool, String) {
        let observation = |(rank, &(state, place, seconds)): (_, &(_, &str, u64))| RankStatus {
            rank,
            state,
            place: place.into(),
            since_us: seconds * 1_000_000,
        };
        let status = Status::of(ranks.iter().enumerate().map(observation).collect(), None, None, None);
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
    fn a_pause_is_a_stall_only_far_beyond_what_the_job_has_shown() {
        let status = |age_s: u64, steps_ms: &[u64]| {
            let pause = Pause { age_us: age_s * 1_000_000, steps_us: steps_ms.iter().map(|ms| ms * 1000).collect() };
            Status::of(Vec::new(), Some(pause), None, None)
        };
        assert!(status(6, &[100; 9]).text.starts_with("No step has ended for 6.0 s, and one usually takes 100 ms."));
        assert!(status(6, &[100, 100, 60_000, 100, 100]).stalled, "one long step does not make the next usual");
        assert!(!status(4, &[100; 9]).stalled);
        assert!(!status(19, &[2000; 9]).stalled);
        assert!(!status(80, &[100, 60_000, 100, 60_000, 100]).stalled);
        assert!(!status(900, &[100]).stalled);
    }

    #[test]
    fn a_death_is_a_stall_at_once() {
        let text = "Rank 1 died or cannot be reached.";
        assert_eq!(status(&[(Waiting, "close", 0), (Dead, "close", 0)]), (true, text.into()));
    }
}
