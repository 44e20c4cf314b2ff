//! The longest stretches of one backward in which no gradient arrived.

use bucketline_core::{Gap, Parameter, RankTiming};

const KEPT: usize = 4;
/// Of all but the longest, shorter ones are not worth their bytes.
const SHORTEST_US: u64 = 1000;

#[derive(Default)]
pub struct Gaps {
    last_arrival_us: u64,
    /// Each with the parameter that ended it, the longest first.
    longest: [Option<(u64, usize)>; KEPT],
}

impl Gaps {
    pub fn note_arrival(&mut self, parameter: usize, now_us: u64) {
        let mut gap = Some((now_us - std::mem::replace(&mut self.last_arrival_us, now_us), parameter));
        for kept in &mut self.longest {
            if gap > *kept {
                std::mem::swap(kept, &mut gap);
            }
        }
    }

    pub fn write(&self, timing: &mut RankTiming, parameters: &[Parameter]) {
        let named = |&(us, at): &(u64, usize)| Gap { parameter: parameters[at].name.clone(), us };
        let mut gaps = self.longest.iter().flatten();
        timing.longest_gap = gaps.next().map(named);
        timing.next_gaps = gaps.filter(|(us, _)| *us >= SHORTEST_US).map(named).collect();
    }
}
