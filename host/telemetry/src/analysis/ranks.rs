//! Which ranks the others wait for, over some steps.

use std::collections::BTreeMap;
use std::sync::Arc;

use bucketline_core::{RankTiming, StepRecord};
use schemars::JsonSchema;
use serde::Serialize;

use super::spread::{commonest, median, notable_us};

const LATE_SHARE_OF_STEP: f64 = 0.03;
/// A gap is *long* from this time and this share of backward on, and *usual* if it is in this share of the steps.
const LONG_GAP: (u64, f64) = (5000, 0.4);
const USUAL_SHARE: f64 = 0.75;

/// How often a rank ends backward after the others, and by how much.
#[derive(Debug, Serialize, JsonSchema)]
#[schemars(rename = "RankSummary")]
pub(super) struct RankRow {
    pub(super) rank: usize,
    pub(super) backward_us: f64,
    exposed_us: f64,
    pub(super) late_share: f64,
    pub(super) late_us: f64,
    /// Whether it was the very last in most of the steps in which it was late.
    #[serde(skip)]
    pub(super) is_last: bool,
    /// In those steps, how much longer its backward took than the others'.
    #[serde(skip)]
    pub(super) slower_us: f64,
    /// A long gap that is usual on this rank: the parameter that ends it, and its length.
    #[serde(skip)]
    pub(super) usual_gap: Option<(String, f64)>,
}

/// One rank in one step, beside the median of the others.
struct RankInStep<'a> {
    timing: &'a RankTiming,
    behind_us: f64,
    slower_us: f64,
    is_last: bool,
}

pub(super) fn rows(steps: &[Arc<StepRecord>], step_us: f64) -> Vec<RankRow> {
    let mut by_rank = BTreeMap::<_, Vec<_>>::new();
    for sample in steps.iter().flat_map(|step| ranks_in(step)) {
        by_rank.entry(sample.timing.rank).or_default().push(sample);
    }
    let late_from_us = notable_us(LATE_SHARE_OF_STEP, step_us);
    let row = |(rank, samples): (usize, Vec<RankInStep>)| {
        let late = Vec::from_iter(samples.iter().filter(|sample| sample.behind_us >= late_from_us));
        RankRow {
            rank,
            backward_us: median(samples.iter().map(|sample| sample.timing.backward_us as f64)).unwrap_or(0.0),
            exposed_us: median(samples.iter().map(|sample| sample.timing.exposed_us as f64)).unwrap_or(0.0),
            late_share: late.len() as f64 / samples.len() as f64,
            late_us: median(late.iter().map(|sample| sample.behind_us)).unwrap_or(0.0),
            is_last: 10 * late.iter().filter(|sample| sample.is_last).count() >= 9 * late.len(),
            slower_us: median(late.iter().map(|sample| sample.slower_us)).unwrap_or(0.0),
            usual_gap: usual_gap(&samples),
        }
    };
    by_rank.into_iter().map(row).collect()
}

/// When each rank's backward began, after the earliest one's. The last bucket's meeting, one instant on all ranks,
/// takes the place of a common clock. Without any bucket, the end of the step does.
pub(super) fn starts_us(step: &StepRecord) -> Vec<u64> {
    let last_common = step.ranks.iter().map(|rank| rank.buckets.len()).min().and_then(|count| count.checked_sub(1));
    let instant = |rank: &RankTiming| match last_common {
        Some(bucket) => rank.buckets[bucket].met_us,
        None => rank.backward_us.saturating_add(rank.exposed_us),
    };
    let longest = step.ranks.iter().map(instant).max().unwrap_or(0);
    step.ranks.iter().map(|rank| longest - instant(rank)).collect()
}

fn ranks_in(step: &StepRecord) -> Vec<RankInStep<'_>> {
    let lengths = Vec::from_iter(step.ranks.iter().map(|rank| rank.backward_us as f64));
    let ends = Vec::from_iter(starts_us(step).into_iter().zip(&lengths).map(|(start, length)| start as f64 + length));
    let last_end = ends.iter().copied().fold(0.0, f64::max);
    let (behind, slower) = (over_the_others(&ends), over_the_others(&lengths));
    let sample = |(at, timing)| RankInStep {
        timing,
        behind_us: behind[at],
        slower_us: slower[at],
        is_last: ends[at] == last_end,
    };
    step.ranks.iter().enumerate().map(sample).collect()
}

/// By how much each value exceeds the (lower) median of the other ones.
fn over_the_others(values: &[f64]) -> Vec<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_unstable_by(f64::total_cmp);
    let middle = values.len().saturating_sub(2) / 2;
    let others = |value: f64| if value > sorted[middle] { Some(&sorted[middle]) } else { sorted.get(middle + 1) };
    values.iter().map(|&value| others(value).map_or(0.0, |median| value - median)).collect()
}

fn usual_gap(samples: &[RankInStep]) -> Option<(String, f64)> {
    let long_gaps = || {
        samples.iter().filter_map(|RankInStep { timing, .. }| {
            let gap = timing.longest_gap.as_ref()?;
            (gap.us >= LONG_GAP.0 && gap.us as f64 >= LONG_GAP.1 * timing.backward_us as f64).then_some(gap)
        })
    };
    let parameter = commonest(long_gaps().map(|gap| &gap.parameter))?;
    let lengths = Vec::from_iter(long_gaps().filter(|gap| gap.parameter == *parameter).map(|gap| gap.us as f64));
    let is_usual = lengths.len() as f64 >= USUAL_SHARE * samples.len() as f64;
    median(lengths).filter(|_| is_usual).map(|us| (parameter.clone(), us))
}

#[cfg(test)]
mod tests {
    use super::over_the_others;

    #[test]
    fn a_value_is_left_out_of_the_median_that_it_is_held_against() {
        assert_eq!(over_the_others(&[5.0]), [0.0]);
        assert_eq!(over_the_others(&[1.0, 9.0]), [-8.0, 8.0]);
        assert_eq!(over_the_others(&[9.0, 1.0, 8.0]), [8.0, -7.0, 7.0]);
        assert_eq!(over_the_others(&[1.0, 2.0, 3.0, 9.0]), [-2.0, -1.0, 1.0, 7.0]);
    }
}
