//! Which ranks the others wait for, over some steps.

use std::collections::BTreeMap;
use std::sync::Arc;

use bucketline_core::{RankTiming, StepRecord};
use schemars::JsonSchema;
use serde::Serialize;

use super::spread::{mean, median, notable_us};

const LATE_SHARE_OF_STEP: f64 = 0.03;
/// On a busy host every rank is often a little late, so delays are also counted from multiples of the least.
const DELAY_FACTORS: [f64; 3] = [1.0, 4.0, 16.0];
/// A rank is *far* behind from this share of a step and this time on, which a busy host seldom causes by chance.
const FAR_SHARE_OF_STEP: f64 = 0.5;
const FAR_US: f64 = 50_000.0;

/// How often a rank is later than the others, and by how much.
#[derive(Debug, Serialize, JsonSchema)]
#[schemars(rename = "RankSummary")]
pub(super) struct RankRow {
    pub(super) rank: usize,
    pub(super) backward_us: f64,
    exposed_us: f64,
    late_share: f64,
    late_us: f64,
    wait_before_us: f64,
    gradient_norm: Option<f64>,
    skipped_batches: usize,
    /// The mean, less the longest, of the times that it was idle beside collectives that cannot be timed.
    #[serde(skip)]
    pub(super) idle_us: Option<f64>,
    /// All its delays, and then only ever longer ones.
    #[serde(skip)]
    pub(super) late: [Lateness; DELAY_FACTORS.len()],
    /// Only the steps in which it was far behind, which small delays in the other steps would drown.
    #[serde(skip)]
    pub(super) far_behind: Lateness,
}

/// The steps in which a rank ended backward some time after the others would have, had none waited before it.
#[derive(Debug)]
pub(super) struct Lateness {
    pub(super) times: usize,
    pub(super) share: f64,
    pub(super) median_us: f64,
    pub(super) total_us: f64,
    pub(super) longest_us: f64,
    /// Whether it was the very last in most of those steps.
    pub(super) is_last: bool,
    /// In those steps, how much longer its backward took than the others'.
    pub(super) slower_us: f64,
    /// And how much longer the others waited before backward.
    pub(super) awaited_us: f64,
}

impl Lateness {
    fn of(samples: &[RankInStep], from_us: f64) -> Self {
        let late = Vec::from_iter(samples.iter().filter(|sample| sample.behind_us >= from_us));
        let delays = || late.iter().map(|sample| sample.behind_us);
        Self {
            times: late.len(),
            share: late.len() as f64 / samples.len() as f64,
            median_us: median(delays()).unwrap_or(0.0),
            total_us: delays().sum(),
            longest_us: delays().fold(0.0, f64::max),
            is_last: 10 * late.iter().filter(|sample| sample.is_last).count() >= 9 * late.len(),
            slower_us: median(late.iter().map(|sample| sample.slower_us)).unwrap_or(0.0),
            awaited_us: median(late.iter().map(|sample| sample.awaited_us)).unwrap_or(0.0),
        }
    }
}

/// One rank in one step, beside the median of the others.
struct RankInStep<'a> {
    timing: &'a RankTiming,
    behind_us: f64,
    slower_us: f64,
    awaited_us: f64,
    is_last: bool,
}

pub(super) fn rows(steps: &[Arc<StepRecord>], step_us: f64) -> Vec<RankRow> {
    let mut by_rank = BTreeMap::<_, Vec<_>>::new();
    for sample in steps.iter().flat_map(|step| ranks_in(step)) {
        by_rank.entry(sample.timing.rank).or_default().push(sample);
    }
    let late_from_us = notable_us(LATE_SHARE_OF_STEP, step_us);
    let row = |(rank, samples): (usize, Vec<RankInStep>)| {
        let late = DELAY_FACTORS.map(|factor| Lateness::of(&samples, factor * late_from_us));
        RankRow {
            rank,
            backward_us: median(samples.iter().map(|sample| sample.timing.backward_us as f64)).unwrap_or(0.0),
            exposed_us: median(samples.iter().map(|sample| sample.timing.exposed_us as f64)).unwrap_or(0.0),
            late_share: late[0].share,
            late_us: late[0].median_us,
            wait_before_us: median(samples.iter().map(|sample| sample.timing.wait_before_us as f64)).unwrap_or(0.0),
            gradient_norm: median(samples.iter().filter_map(|sample| sample.timing.gradient_norm())),
            skipped_batches: samples.iter().filter(|sample| sample.timing.skipped_batch).count(),
            idle_us: idle_us(&samples),
            late,
            far_behind: Lateness::of(&samples, FAR_US.max(FAR_SHARE_OF_STEP * step_us)),
        }
    };
    by_rank.into_iter().map(row).collect()
}

/// Evaluating or saving once is no pattern, so the longest time is left out.
fn idle_us(samples: &[RankInStep]) -> Option<f64> {
    samples.iter().find_map(|sample| sample.timing.idle_us)?;
    let mut times = Vec::from_iter(samples.iter().map(|sample| sample.timing.idle_us.unwrap_or(0)));
    times.sort_unstable();
    times.pop();
    mean(times)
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
    // A wait before backward lines the ranks up, and would hide the one that caused it.
    let head_starts = Vec::from_iter(step.ranks.iter().map(|rank| -(rank.wait_before_us as f64)));
    let end = |(at, start): (usize, u64)| head_starts[at] + start as f64 + lengths[at];
    let ends = Vec::from_iter(starts_us(step).into_iter().enumerate().map(end));
    let last_end = ends.iter().copied().fold(f64::MIN, f64::max);
    let (behind, slower, awaited) = (over_the_others(&ends), over_the_others(&lengths), over_the_others(&head_starts));
    let sample = |(at, timing)| RankInStep {
        timing,
        behind_us: behind[at],
        slower_us: slower[at],
        awaited_us: awaited[at],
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
