//! The layers that backward spends long in. A step says only which gap between gradients was each rank's longest.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bucketline_core::{Gap, PlanRecord, RankTiming, StepRecord};

use super::spread::median;

/// A gap is *long* from this time, this share of backward and this many times an average other layer's time on.
const LONG_US: u64 = 5000;
const LONG_SHARE: f64 = 0.2;
const LONG_FACTOR: f64 = 3.0;
/// Slow layers take turns at being the slowest. A few of them together must end a long gap in this share of the steps.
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
        if let Some(gap) = long_gap(timing, layers.len()) {
            by_rank.entry(timing.rank).or_default().entry(&gap.parameter).or_default().push(gap.us as f64);
        }
    }
    let share = |times: usize| times as f64 / steps.len() as f64;
    let mut usual = Vec::new();
    for (rank, by_parameter) in by_rank {
        let mut common = Vec::from_iter(by_parameter);
        common.retain(|(_, lengths)| lengths.len() >= MIN_TIMES && share(lengths.len()) >= MIN_SHARE);
        common.sort_by_key(|(_, lengths)| Reverse(lengths.len()));
        common.truncate(MAX_SLOW_LAYERS);
        if share(common.iter().map(|(_, lengths)| lengths.len()).sum()) >= USUAL_SHARE {
            let gap =
                |(name, lengths): (&String, _)| Some(UsualGap { rank, parameter: name.clone(), us: median(lengths)? });
            usual.extend(common.into_iter().filter_map(gap));
        }
    }
    usual
}

fn long_gap(timing: &RankTiming, layers: usize) -> Option<&Gap> {
    let gap = timing.longest_gap.as_ref()?;
    let (us, backward_us) = (gap.us as f64, timing.backward_us as f64);
    let stands_out = layers > 1 && us * (layers - 1) as f64 >= LONG_FACTOR * (backward_us - us);
    (gap.us >= LONG_US && us >= LONG_SHARE * backward_us && stands_out).then_some(gap)
}
