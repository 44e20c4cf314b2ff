//! When to try another plan, and whether to keep it.
//!
//! A *search* measures the plan that holds, and then gives a few proposals a *trial* each. After it the tuner only
//! watches, ever more rarely, and searches again if the job's pace moves.

use bucketline_policy::{Model, log};

use crate::Buckets;
use crate::forecast::{Forecast, Memory, Proposal};
use crate::measured::{Measured, Pace};

/// A plan is measured for so many steps. With the step that planning takes, the first search ends by step 22.
const WINDOW: u32 = 6;
/// Each trial costs new buffers, and maybe slower steps.
const TRIALS_IN_A_SEARCH: usize = 2;
/// A proposal is tried if it saves memory, or may save this share of a step, and enough to win a trial.
const WORTH_A_TRIAL: f64 = 0.015;
/// The steps between two looks at a settled job double from the first of these to the second.
const WATCH: (u32, u32) = (16, 128);
/// Both double with each search in a row whose trials saved less than this share of a step, so many times at most.
const CLEAR_GAIN: f64 = 0.1;
const MOST_DOUBLINGS: u32 = 6;
/// A gain of so many times the forecast's is taken for a swing in the machine's speed, and does not count there.
const SWING_IN_HOPES: f64 = 3.0;

/// A trial must win by so many standard errors. That is few, as the forecast speaks for it too. Where the noise hides
/// which plan is faster, the one that takes less memory is kept.
fn errors_to_win(proposal: &Proposal) -> f64 {
    match proposal.memory {
        Memory::Less => -1.0,
        Memory::Alike => 0.5,
        Memory::More => 1.0,
    }
}

struct Search {
    /// By the trials that won.
    saved_us: f64,
    /// Of the best plan.
    pace: Pace,
    /// Those that are still to be tried, the next last.
    proposals: Vec<Proposal>,
    trials: usize,
}

enum Phase {
    Measuring,
    Trying(Proposal, Search),
    Watching {
        pace: Pace,
        wait: u32,
    },
    /// The pace has moved in one look, which a second must confirm.
    Doubting(Pace),
}

pub struct Tuner {
    best: Buckets,
    phase: Phase,
    doublings: u32,
}

impl Tuner {
    pub fn new(first: Buckets) -> Self {
        Self { best: first, phase: Phase::Measuring, doublings: 0 }
    }

    /// The plan to run now.
    pub fn buckets(&self) -> &Buckets {
        if let Phase::Trying(proposal, _) = &self.phase { &proposal.buckets } else { &self.best }
    }

    pub fn steps_to_wait(&self) -> u32 {
        match self.phase {
            Phase::Measuring | Phase::Trying(..) => WINDOW,
            Phase::Watching { wait, .. } => wait << self.doublings,
            Phase::Doubting(_) => WATCH.0,
        }
    }

    /// Takes in the steps that ran under [`Self::buckets`].
    pub fn advance(mut self, model: &Model) -> Self {
        let Some(measured) = Measured::of(model) else { return self };
        let now = measured.pace();
        let search_from = |best: &Buckets, saved_us, trials| {
            let mut proposals = Forecast::new(model, &measured.timings(), now.backward.median).proposals(best);
            proposals.retain(|proposal| {
                let to_win_us = errors_to_win(proposal) * now.step.error_beside(now.step);
                proposal.memory == Memory::Less
                    || proposal.hoped_gain_us > to_win_us.max(WORTH_A_TRIAL * now.step.median)
            });
            proposals.dedup_by(|one, other| one.buckets == other.buckets);
            proposals.reverse();
            Search { saved_us, pace: now, proposals, trials }
        };
        self.phase = match std::mem::replace(&mut self.phase, Phase::Measuring) {
            Phase::Watching { pace, .. } if now.has_moved_from(&pace) => Phase::Doubting(pace),
            Phase::Watching { pace, wait } => {
                Phase::Watching { pace: pace.or_surer(now), wait: (2 * wait).min(WATCH.1) }
            }
            Phase::Doubting(pace) if !now.has_moved_from(&pace) => {
                Phase::Watching { pace: pace.or_surer(now), wait: WATCH.0 }
            }
            Phase::Measuring | Phase::Doubting(_) => self.go_on(search_from(&self.best, 0.0, 0)),
            Phase::Trying(proposal, search) => {
                let (gain_us, error_us) =
                    (search.pace.step.median - now.step.median, now.step.error_beside(search.pace.step));
                if gain_us > errors_to_win(&proposal) * error_us {
                    self.best = proposal.buckets;
                    let is_swing = gain_us > SWING_IN_HOPES * proposal.hoped_gain_us;
                    let saved_us = search.saved_us + if is_swing { 0.0 } else { gain_us };
                    let mut next = search_from(&self.best, saved_us, search.trials);
                    // The C library keeps what even a lost trial took, so overlap is not tried on its forecast alone.
                    let is_rival = |other: &Proposal| other.hoped_gain_us > gain_us + error_us;
                    if proposal.memory == Memory::Less && !search.proposals.iter().any(is_rival) {
                        next.proposals.retain(|other| other.memory != Memory::More);
                    }
                    self.go_on(next)
                } else if gain_us > -error_us && search.proposals.is_empty() {
                    // It may have lost to noise, and its timings say more of the link than those before.
                    self.go_on(Search { pace: search.pace, ..search_from(&self.best, search.saved_us, search.trials) })
                } else {
                    self.go_on(search)
                }
            }
        };
        self
    }

    /// Starts the next trial, or ends the search.
    fn go_on(&mut self, mut search: Search) -> Phase {
        if search.trials < TRIALS_IN_A_SEARCH
            && let Some(proposal) = search.proposals.pop()
        {
            return Phase::Trying(proposal, Search { trials: search.trials + 1, ..search });
        }
        let Search { saved_us, pace, trials, .. } = search;
        if trials > 0 {
            let paid = saved_us > CLEAR_GAIN * (pace.step.median + saved_us);
            self.doublings = if paid { 0 } else { (self.doublings + 1).min(MOST_DOUBLINGS) };
            let (count, step_us) = (self.best.len(), pace.step.median as u64);
            log::debug(&format!("settled on {count} buckets: backward and its wait take {step_us} µs"));
        }
        Phase::Watching { pace, wait: WATCH.0 }
    }
}
