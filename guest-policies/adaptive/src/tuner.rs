//! Chooses how much to compress, by trying levels and timing the steps.

/// Below this share of backward, the wait for reduction is not worth any loss.
const TOLERATED: f64 = 0.2;
/// A level is expected to do if its transfers take this share of backward.
const HIDDEN: f64 = 0.5;
/// A lossier level must bring a step's time below this share, and a more exact one may raise it to that.
const WORTH_LOSS: f64 = 0.9;
const WORTH_PRECISION: f64 = 1.03;
/// The steps that a level is tried for.
pub const TRIAL_STEPS: u32 = 3;
/// The steps between trials. The pause doubles with each that fails.
const SHORTEST_PAUSE: u32 = 64;
const LONGEST_PAUSE: u32 = 1024;

#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub enum Level {
    #[default]
    Exact,
    EightBits,
    FourBits,
    LowRank,
}

const LEVELS: [Level; 4] = [Level::Exact, Level::EightBits, Level::FourBits, Level::LowRank];

/// A typical step, in microseconds.
#[derive(Clone, Copy)]
pub struct Timing {
    pub backward: f64,
    pub exposed: f64,
    /// Of all buckets together.
    pub transfer: f64,
}

#[derive(Default)]
pub struct Tuner {
    pub level: Level,
    /// During a trial, the level before it and a step's time then.
    before: Option<(Level, f64)>,
    failures: u32,
    /// Whether the next trial is of a more exact level, even if communication is exposed.
    backs_off_next: bool,
}

impl Level {
    /// Roughly the share of float32's bytes that it sends.
    fn bytes(self) -> f64 {
        [1.0, 0.25, 0.13, 0.05][self as usize]
    }

    fn more_exact(self) -> Self {
        LEVELS[(self as usize).saturating_sub(1)]
    }
}

impl Tuner {
    /// Takes the timing under the present level, and chooses the next. Returns the steps after which to call again.
    pub fn update(&mut self, timing: Timing) -> u32 {
        let (time, trial) = (timing.backward + timing.exposed, self.before.take());
        if let Some((before, time_before)) = trial {
            let is_lossier = self.level > before;
            if time > time_before * if is_lossier { WORTH_LOSS } else { WORTH_PRECISION } {
                return self.give_up(before, time_before);
            }
            (self.failures, self.backs_off_next) = (0, !is_lossier);
        }
        let is_exposed = timing.exposed > TOLERATED * timing.backward;
        let has_just_risen = trial.is_some_and(|(before, _)| self.level > before);
        let next = if is_exposed && self.level < Level::LowRank && !(self.backs_off_next && self.level > Level::Exact) {
            let would_do =
                |level: &Level| timing.transfer * level.bytes() / self.level.bytes() <= HIDDEN * timing.backward;
            LEVELS.into_iter().filter(|&level| level > self.level).find(would_do).unwrap_or(Level::LowRank)
        } else if has_just_risen || self.level == Level::Exact {
            return SHORTEST_PAUSE;
        } else {
            self.level.more_exact()
        };
        self.before = Some((std::mem::replace(&mut self.level, next), time));
        TRIAL_STEPS
    }

    fn give_up(&mut self, before: Level, time_before: f64) -> u32 {
        // Compressing takes time too, so a level in between may still pay.
        if self.level.more_exact() > before {
            (self.level, self.before) = (self.level.more_exact(), Some((before, time_before)));
            return TRIAL_STEPS;
        }
        self.backs_off_next = self.level > before;
        (self.level, self.failures) = (before, (self.failures + 1).min(16));
        (SHORTEST_PAUSE << self.failures).min(LONGEST_PAUSE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The level after each of `steps` steps on a link that takes `exact` for a step's float32, beside a backward of 100.
    fn run(tuner: &mut Tuner, exact: f64, steps: u32) -> Vec<Level> {
        let mut levels = Vec::new();
        while levels.len() < steps as usize {
            let transfer = exact * tuner.level.bytes() + [0.0, 4.0, 4.0, 30.0][tuner.level as usize];
            let pause =
                tuner.update(Timing { backward: 100.0, exposed: (transfer - 70.0).max(0.1 * transfer), transfer });
            levels.extend((0..pause).map(|_| tuner.level));
        }
        levels
    }

    fn share_of(level: Level, levels: &[Level]) -> f64 {
        levels.iter().filter(|&&each| each == level).count() as f64 / levels.len() as f64
    }

    #[test]
    fn it_settles_on_the_most_exact_level_that_keeps_up() {
        for (exact, level) in
            [(60.0, Level::Exact), (200.0, Level::EightBits), (500.0, Level::FourBits), (2000.0, Level::LowRank)]
        {
            assert!(share_of(level, &run(&mut Tuner::default(), exact, 5000)) > 0.97, "at {exact}");
        }
        assert_eq!(share_of(Level::Exact, &run(&mut Tuner::default(), 60.0, 5000)), 1.0);
    }

    #[test]
    fn it_follows_a_link_that_recovers_and_slows_again() {
        let tuner = &mut Tuner::default();
        for (exact, level) in [(2000.0, Level::LowRank), (20.0, Level::Exact), (2000.0, Level::LowRank)] {
            run(tuner, exact, 1100);
            assert!(share_of(level, &run(tuner, exact, 3000)) > 0.97, "at {exact}");
        }
    }
}
