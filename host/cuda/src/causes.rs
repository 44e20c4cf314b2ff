//! Finds the rank because of which work on the devices cannot finish.

use std::thread;
use std::time::{Duration, Instant};

use bucketline_collectives::{Error, RankObservation, RankObserver, RankState, Result};
use bucketline_core::name_ranks;

/// A rank that has left or given up may have done its part first, so a collective gets this long to finish.
const GRACE: Duration = Duration::from_secs(5);
/// A fault may show on the device just before the channel knows which rank died.
const TIME_TO_NAME: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(50);

/// The error for a `symptom` on the device, with the rank that caused it if that can be seen.
pub fn explain(observer: &RankObserver, name: &str, symptom: &str) -> Error {
    let noticed = Instant::now();
    let cause = loop {
        let observations = observer.observations();
        if let Some(cause) = describe_dead(&observations) {
            break cause;
        }
        if noticed.elapsed() >= TIME_TO_NAME {
            break describe_absent(&observations).map_or(symptom.into(), |absent| format!("{absent}; {symptom}"));
        }
        thread::sleep(TICK);
    };
    Error::Peer { call: name.into(), cause }
}

/// Fails if work that has `waited` so long is not to be expected any more.
pub fn check_ranks(observer: &RankObserver, name: &str, waited: Duration, timeout: Duration) -> Result<()> {
    let observations = observer.observations();
    let late = || {
        let stalest = observations.iter().enumerate().max_by_key(|(_, observation)| observation.since);
        let hint = stalest.map(|(rank, last)| format!("; rank {rank} has been silent longest, since {}", last.place));
        format!("the devices did not finish it within {} s{}", timeout.as_secs_f32(), hint.unwrap_or_default())
    };
    let cause = describe_dead(&observations)
        .or_else(|| describe_absent(&observations).filter(|_| waited >= GRACE))
        .or_else(|| (waited >= timeout).then(late));
    cause.map_or(Ok(()), |cause| Err(Error::Peer { call: name.into(), cause }))
}

fn describe_those_in(observations: &[RankObservation], state: RankState, what: &str) -> Option<String> {
    let ranks: Vec<usize> = (0..observations.len()).filter(|&rank| observations[rank].state == state).collect();
    (!ranks.is_empty()).then(|| format!("{} {what}", name_ranks(&ranks)))
}

fn describe_dead(observations: &[RankObservation]) -> Option<String> {
    describe_those_in(observations, RankState::Dead, "died; look for the cause in the output there")
}

fn describe_absent(observations: &[RankObservation]) -> Option<String> {
    describe_those_in(observations, RankState::Left, "exited or left the group").or_else(|| {
        describe_those_in(observations, RankState::GaveUp, "gave up, after a timeout, an interrupt or an error there")
    })
}
