//! The layers that backward spends long in. A step says which few gaps between gradients were each rank's longest.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bucketline_core::{Gap, PlanRecord, RankTiming, StepRecord};

use super::spread::median;

/// A gap is *long* from this time, this share of backward and this many times an average quicker layer's time on.
const LONG_US: u64 = 5000;
const LONG_SHARE: f64 = 0.2;
const LONG_FACTOR: f64 = 3.0;
/// Beside a longer one, which has lengthened backward, this share will do.
const NEXT_SHARE: f64 = 0.15;
/// A slow layer ends a long gap in this share of the steps. If none does, a few that take turns at it count together,
/// as in an old record that has only each step's longest gap.
const USUAL_SHARE: f64 = 0.75;
const MAX_SLOW_LAYERS: usize = 3;
/// One that was the slowest less often may only have been preempted.
const MIN_TIMES: usize = 3;
const MIN_SHARE: f64 = 0.05;

/// A long gap that is usual on one rank.
pub(super) struct UsualGap {
    pub(super) rank: usize,
    /// The parameter whose gradient ends it.
    pub(super) parameter: String,
    pub(super) us: f64,
}

pub(super) fn usual(plan: &PlanRecord, steps: &[Arc<StepRecord>]) -> Vec<UsualGap> {
    let names = plan.buckets.iter().filter(|bucket| !bucket.tail).flat_map(|bucket| &bucket.parameters);
    let layers = BTreeSet::from_iter(names.map(|name| name.rsplit_once('.').map_or(&name[..], |(layer, _)| layer)));
    let mut by_rank = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
    for timing in steps.iter().flat_map(|step| &step.ranks) {
        for gap in long_gaps(timing, layers.len()) {
            by_rank.entry(timing.rank).or_default().entry(&gap.parameter).or_default().push(gap.us as f64);
        }
    }
    let share = |times: usize| times as f64 / steps.len() as f64;
    let mut usual = Vec::new();
    for (rank, by_parameter) in by_rank {
        let mut common = Vec::from_iter(by_parameter);
        common.retain(|(_, lengths)| lengths.len() >= MIN_TIMES && share(lengths.len()) >= MIN_SHARE);
        common.sort_by_key(|(_, lengths)| Reverse(lengths.len()));
        let always = common.partition_point(|(_, lengths)| share(lengths.len()) >= USUAL_SHARE);
        common.truncate(if always > 0 { always } else { MAX_SLOW_LAYERS });
        if share(common.iter().map(|(_, lengths)| lengths.len()).sum()) >= USUAL_SHARE {
            let gap =
                |(name, lengths): (&String, _)| Some(UsualGap { rank, parameter: name.clone(), us: median(lengths)? });
            usual.extend(common.into_iter().filter_map(gap));
        }
    }
    usual
}

/// Slow layers would hide each other, so a gap that stands out from the quicker layers makes all longer ones count.
fn long_gaps(timing: &RankTiming, layers: usize) -> impl Iterator<Item = &Gap> {
    let (gaps, backward_us) = (timing.longest_gap.iter().chain(&timing.next_gaps), timing.backward_us as f64);
    let (mut rest_us, mut count) = (backward_us, 0);
    for (at, gap) in gaps.clone().enumerate() {
        let (us, quicker) = (gap.us as f64, layers.saturating_sub(at + 1));
        rest_us -= us;
        // Most layers must be quicker, or else these are simply the model's large ones.
        let stands_out = quicker > 3 * at && us * quicker as f64 >= LONG_FACTOR * rest_us;
        if gap.us < LONG_US || us < backward_us * if at == 0 { LONG_SHARE } else { NEXT_SHARE } {
            break;
        }
        count = if stands_out { at + 1 } else { count };
    }
    gaps.take(count)
}
