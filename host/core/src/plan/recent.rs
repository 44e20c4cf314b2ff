//! What recent steps have shown, as a bucketing policy is told it.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::observations::Arrival;
use super::spec::Groups;
use crate::{BucketFacts, ModelFacts, RankTiming, StepFacts, StepRecord};

/// The arrivals of one rank's gradients over some steps.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ArrivalTotals {
    passes: u64,
    /// For each parameter, the passes in which its gradient came, and the sum of its arrival times.
    arrivals: Vec<(u64, u64)>,
}

impl ArrivalTotals {
    /// Counts a backward pass. One without any gradient is that of a joined rank, and says nothing of the model.
    pub fn add(&mut self, arrivals: &[Option<Arrival>]) {
        self.passes += u64::from(arrivals.iter().any(Option::is_some));
        self.arrivals.resize(arrivals.len(), (0, 0));
        for ((passes, total_us), arrival) in self.arrivals.iter_mut().zip(arrivals) {
            if let Some(arrival) = arrival {
                *passes += 1;
                *total_us += arrival.time_us;
            }
        }
    }
}

/// What programs have reported: for each parameter and name, the sum and the number of the values.
#[derive(Default)]
pub struct Reports(BTreeMap<usize, BTreeMap<String, (f64, u32)>>);

impl Reports {
    /// Counts one value.
    pub fn add(&mut self, parameter: usize, name: String, value: f32) {
        let (sum, count) = self.0.entry(parameter).or_default().entry(name).or_default();
        (*sum, *count) = (*sum + f64::from(value), count.saturating_add(1));
    }

    fn means(&self, parameter: usize) -> Vec<(String, f32)> {
        let all = self.0.get(&parameter).into_iter().flatten();
        all.map(|(name, &(sum, count))| (name.clone(), (sum / f64::from(count)) as f32)).collect()
    }
}

/// The steps since a policy was last asked.
pub struct Recent {
    /// One for each rank.
    pub totals: Vec<ArrivalTotals>,
    /// Oldest first, and all under one plan.
    pub steps: Vec<Arc<StepRecord>>,
    /// Each from the lowest rank that ran the program.
    pub reports: Reports,
}

impl Recent {
    /// `facts` are those of the `offered` parameters, and the steps ran under `groups`.
    pub fn add_to(&self, facts: &mut ModelFacts, offered: &[usize], groups: &Groups) {
        if self.steps.is_empty() {
            return;
        }
        let mut bucket_of = vec![None; offered.iter().max().map_or(0, |last| last + 1)];
        for (bucket, group) in groups.iter().enumerate() {
            group.iter().for_each(|&at| bucket_of[at] = Some(bucket));
        }
        let all_passes: u64 = self.totals.iter().map(|totals| totals.passes).sum();
        for (facts, &at) in facts.parameters.iter_mut().zip(offered) {
            let on_ranks = || self.totals.iter().filter_map(|totals| totals.arrivals.get(at));
            let latest_mean = on_ranks().filter_map(|&(passes, total_us)| total_us.checked_div(passes)).max();
            let passes: u64 = on_ranks().map(|&(passes, _)| passes).sum();
            facts.arrival_us = latest_mean.or(facts.arrival_us);
            facts.usage = Some(passes as f32 / all_passes.max(1) as f32);
            (facts.bucket, facts.reported) = (bucket_of[at], self.reports.means(at));
        }
        facts.timed_steps = self.steps.iter().map(|step| over_all_ranks(&step.ranks, groups.len())).collect();
    }
}

/// The ranks end a step together. So the one whose step is shortest began last, and the others' clocks are ahead of its
/// by what their steps are longer.
fn over_all_ranks(ranks: &[RankTiming], buckets: usize) -> StepFacts {
    let length_us = |rank: &RankTiming| rank.backward_us + rank.exposed_us;
    let shortest_us = ranks.iter().map(length_us).min().unwrap_or(0);
    let exposed_us = ranks.iter().map(|rank| rank.exposed_us).min().unwrap_or(0);
    let mut buckets = vec![BucketFacts::default(); buckets];
    for rank in ranks {
        let ahead_us = length_us(rank) - shortest_us;
        for (bucket, timing) in buckets.iter_mut().zip(&rank.buckets) {
            bucket.ready_us = bucket.ready_us.max(timing.ready_us.saturating_sub(ahead_us));
            bucket.transfer_us = bucket.transfer_us.max(timing.end_us.saturating_sub(timing.met_us));
            bucket.bytes_sent = bucket.bytes_sent.max(timing.bytes_sent);
        }
    }
    StepFacts { backward_us: shortest_us - exposed_us, exposed_us, buckets }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::BucketTiming;

    #[test]
    fn a_step_is_timed_from_when_the_last_rank_began() {
        let rank = |backward_us, exposed_us, [ready_us, met_us, end_us, bytes_sent]: [u64; 4]| {
            let buckets = vec![BucketTiming { ready_us, met_us, end_us, bytes_sent, ..BucketTiming::default() }];
            RankTiming { backward_us, exposed_us, buckets, ..RankTiming::default() }
        };
        let slow_but_early = rank(130, 20, [120, 120, 150, 7]);
        let late = rank(60, 40, [50, 70, 95, 9]);
        let joined = rank(0, 400, [0, 370, 390, 0]);
        let buckets = vec![BucketFacts { ready_us: 70, transfer_us: 30, bytes_sent: 9 }];
        let expected = StepFacts { backward_us: 80, exposed_us: 20, buckets };
        assert_eq!(over_all_ranks(&[slow_but_early, late, joined], 1), expected);
    }
}
