//! Finds any step of a record of any length, in bounded memory.

use crate::analysis::Tick;
use crate::archive::Window;

const MAX_MARKS: usize = 1 << 16;

pub(super) struct Mark {
    pub(super) offset: u64,
    pub(super) timings: usize,
    pub(super) tick: Tick,
}

/// A mark for every step while they fit, then for every second one, every fourth and so on. A record of large steps
/// has few, so its history needs no reading; in one of small steps, reading on from a mark is cheap.
pub(super) struct Index {
    marks: Vec<Mark>,
    stride: usize,
    steps: usize,
}

impl Index {
    pub(super) fn new() -> Self {
        Self { marks: Vec::new(), stride: 1, steps: 0 }
    }

    /// Takes every step, in rising order.
    pub(super) fn add(&mut self, mark: Mark) {
        if self.steps == MAX_MARKS * self.stride {
            self.marks = self.marks.drain(..).step_by(2).collect();
            self.stride *= 2;
        }
        if self.steps.is_multiple_of(self.stride) {
            self.marks.push(mark);
        }
        self.steps += 1;
    }

    /// The marks of the steps in `window`, if every step has one.
    pub(super) fn exactly(&self, window: Window, max_timings: usize) -> Option<&[Mark]> {
        (self.stride == 1).then(|| window.of(&self.marks, max_timings, |mark| (mark.tick.step, mark.timings)))
    }

    /// Where to start reading so as to pass all of `window`, and little else.
    pub(super) fn offset_before(&self, window: Window, max_timings: usize) -> Option<u64> {
        let marks = self.exactly(window, max_timings).unwrap_or_else(|| {
            // The last mark may stand for only one step of the window.
            let wider = Window { last: window.last.div_ceil(self.stride).saturating_add(1), ..window };
            let largest = self.marks.iter().map(|mark| mark.timings).max().unwrap_or(0);
            let share = (max_timings / self.stride).saturating_add(2 * largest);
            wider.of(&self.marks, share, |mark| (mark.tick.step, mark.timings))
        });
        marks.first().map(|mark| mark.offset)
    }
}
