//! What stands out in a summary, and what to try about it.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use bucketline_core::{Layout, PlanRecord, name_ranks};
use schemars::JsonSchema;
use serde::Serialize;

use super::buckets::BucketRow;
use super::gaps::UsualGap;
use super::ranks::{Lateness, RankRow};
use super::spread::{median, notable_us};
use super::tick::Tick;
use super::words::{self, capitalised, duration, percent};

/// With fewer steps, a pattern cannot be told from chance.
const MIN_STEPS: usize = 12;
const MAX_FINDINGS_OF_A_KIND: usize = 3;
const OFTEN_LATE_SHARE: f64 = 0.2;
/// A rank that is seldom late is named if it was far behind this often, for this share of all time besides its longest
/// delay, and if it has this share of all ranks' time far behind or was so more often than chance explains.
const MIN_TIMES_FAR_BEHIND: usize = 3;
const FAR_BEHIND_SHARE_OF_TIME: f64 = 0.05;
const FAR_BEHIND_SHARE_OF_RANKS: f64 = 0.75;
/// One cause is named only if it explains this much of a rank's delay.
const CLEAR_CAUSE_SHARE: f64 = 0.75;
const SLOW_RANK_ADVICE: &str =
    "Check whether its batches are larger, or its device or cores are slower or shared. No policy helps.";
const STANDARD_DEVIATIONS: f64 = 3.0;
const EXPOSED_SHARE_OF_STEP: f64 = 0.1;
const OFTEN_SKIPPED_SHARE: f64 = 0.25;
/// Below this size a bucket's time is mostly that of meeting, not of moving bytes.
const SMALL_BUCKET_BYTES: f64 = 256.0 * 1024.0;
const MANY_BUCKETS: usize = 8;

/// What stands out, and what to try.
#[derive(Debug, Default, Serialize, JsonSchema)]
pub(super) struct Finding {
    kind: &'static str,
    text: String,
    advice: &'static str,
    rank: Option<usize>,
    bucket: Option<usize>,
    parameter: Option<String>,
    /// What it adds to an average step.
    #[serde(skip)]
    cost_us: f64,
}

pub(super) struct Evidence<'a> {
    pub(super) plan: &'a PlanRecord,
    pub(super) ticks: &'a [Tick],
    /// The median.
    pub(super) step_us: f64,
    pub(super) mean_step_us: f64,
    /// How many steps the rows come from.
    pub(super) whole_steps: usize,
    pub(super) buckets: &'a [BucketRow],
    pub(super) ranks: &'a [RankRow],
    pub(super) gaps: &'a [UsualGap],
}

impl Evidence<'_> {
    pub(super) fn findings(&self) -> Vec<Finding> {
        let mut findings = Vec::from_iter(self.overflows());
        if self.whole_steps >= MIN_STEPS {
            findings.extend(costliest(self.late_ranks(), MAX_FINDINGS_OF_A_KIND));
            findings.extend(costliest(self.slow_layers(), MAX_FINDINGS_OF_A_KIND));
            findings.extend(self.exposed_transfer());
            findings.extend(self.blocking_bucket());
        }
        costliest(findings, usize::MAX)
    }

    fn late_ranks(&self) -> Vec<Finding> {
        let stands_out = |lateness: fn(&RankRow) -> &Lateness| {
            // The lower quartile, so that up to half of the ranks can stand out together.
            let mut counts = Vec::from_iter(self.ranks.iter().map(|row| lateness(row).times));
            counts.sort_unstable();
            let usual = counts.get(counts.len() / 4).map_or(0.0, |&times| times as f64);
            // Two counts of the same cause differ by about the root of their sum.
            move |times: usize| times as f64 - usual >= STANDARD_DEVIATIONS * (times as f64 + usual).sqrt()
        };
        let (is_often_late, is_often_far) = (stands_out(|row| &row.late), stands_out(|row| &row.far_behind));
        let all_far_us = self.ranks.iter().map(|row| row.far_behind.total_us).sum::<f64>();
        let finding = |RankRow { rank, late, far_behind: far, .. }: &RankRow| {
            let is_frequent = late.share >= OFTEN_LATE_SHARE && is_often_late(late.times);
            let is_costly = far.times >= MIN_TIMES_FAR_BEHIND
                && far.total_us - far.longest_us
                    >= FAR_BEHIND_SHARE_OF_TIME * self.mean_step_us * self.whole_steps as f64
                && (far.total_us >= FAR_BEHIND_SHARE_OF_RANKS * all_far_us || is_often_far(far.times));
            if is_costly && (!is_frequent || far.total_us >= CLEAR_CAUSE_SHARE * late.total_us) {
                Some(late_rank(*rank, far))
            } else {
                is_frequent.then(|| late_rank(*rank, late))
            }
        };
        self.ranks.iter().filter_map(finding).collect()
    }

    fn slow_layers(&self) -> Vec<Finding> {
        let mut by_parameter = BTreeMap::<_, Vec<_>>::new();
        for UsualGap { rank, parameter, us } in self.gaps {
            // The rows are in rank order.
            if let Ok(at) = self.ranks.binary_search_by_key(rank, |row| row.rank) {
                by_parameter.entry(parameter).or_default().push((&self.ranks[at], *us));
            }
        }
        let finding = |(parameter, gaps): (&String, Vec<(&RankRow, f64)>)| {
            let gap_us = median(gaps.iter().map(|&(_, us)| us))?;
            let share = percent(gap_us / median(gaps.iter().map(|(row, _)| row.backward_us))?);
            let ranks = Vec::from_iter(gaps.iter().map(|(row, _)| row.rank));
            let is_everywhere = ranks.len() == self.ranks.len();
            let place = if is_everywhere { String::new() } else { format!(" on {}", name_ranks(&ranks)) };
            let gap = duration(gap_us);
            Some(Finding {
                kind: "slow-layer",
                text: format!(
                    "Backward{place} spends {gap}, {share} of its time, just before the gradient of {parameter}."
                ),
                advice: "Profile that layer and what follows it in forward. Buckets that are full before it travel for \
                    free meanwhile, so end a bucket there.",
                rank: ranks.first().copied().filter(|_| ranks.len() == 1 && !is_everywhere),
                bucket: self.plan.buckets.iter().position(|bucket| bucket.parameters.contains(parameter)),
                parameter: Some(parameter.clone()),
                cost_us: gap_us,
            })
        };
        by_parameter.into_iter().filter_map(finding).collect()
    }

    fn notable_exposure_us(&self) -> f64 {
        notable_us(EXPOSED_SHARE_OF_STEP, self.step_us)
    }

    fn exposed_transfer(&self) -> Option<Finding> {
        let cost_us = self.buckets.iter().map(|row| row.exposed_us).sum::<f64>();
        let worst = self.buckets.iter().max_by(|a, b| a.exposed_us.total_cmp(&b.exposed_us))?;
        let (total, share) = (duration(cost_us), percent(cost_us / self.step_us));
        let (bucket, own) = (words::bucket(self.plan, worst.bucket), duration(worst.exposed_us));
        (cost_us >= self.notable_exposure_us()).then(|| Finding {
            kind: "exposed-transfer",
            text: format!(
                "Transfers after backward take {total}, {share} of a step. The longest is {bucket}, at {own}."
            ),
            advice: self.advice_on_exposure(worst, cost_us),
            bucket: Some(worst.bucket),
            parameter: worst.last_parameter.clone(),
            cost_us,
            ..Finding::default()
        })
    }

    fn advice_on_exposure(&self, worst: &BucketRow, total_us: f64) -> &'static str {
        let bucket = &self.plan.buckets[worst.bucket];
        let exposed = Vec::from_iter(self.buckets.iter().filter(|row| row.exposed_us > 0.0));
        let usual_bytes = median(exposed.iter().map(|row| self.plan.buckets[row.bucket].bytes as f64)).unwrap_or(0.0);
        let dominates = worst.exposed_us >= total_us / 2.0;
        let is_compressed = bucket.recipe.wire.is_some() || bucket.recipe.custom.is_some();
        if !dominates && exposed.len() >= MANY_BUCKETS && usual_bytes < SMALL_BUCKET_BYTES {
            "Many small buckets each pay for a meeting of the ranks. Try a larger cap."
        } else if bucket.layout == Layout::Sparse {
            "It is sparse, so its cost follows the rows touched. If most are, try sparse=False on that table; else \
            accumulate gradients over several batches with no_sync()."
        } else if dominates && bucket.parameters.len() > 1 {
            "Try a smaller cap, so that most of that bucket leaves while backward still runs."
        } else if is_compressed || bucket.dtype.size() <= 2 {
            "Reduce less often: use larger batches, or accumulate gradients over several with no_sync()."
        } else {
            "Send less: try the reduction policy half, which rounds to 16 bits, or accumulate gradients with no_sync()."
        }
    }

    /// Buckets launch in the plan's order, so one that fills late holds up the full ones behind it.
    fn blocking_bucket(&self) -> Option<Finding> {
        let mut held_by = BTreeMap::<usize, Vec<&BucketRow>>::new();
        let mut latest = 0;
        for (at, row) in self.buckets.iter().enumerate() {
            let held_us = self.buckets[latest].ready_us - row.ready_us;
            if held_us <= 0.0 {
                latest = at;
            } else if held_us >= self.notable_exposure_us() {
                held_by.entry(latest).or_default().push(row);
            }
        }
        let finding = |(at, held): (usize, Vec<&BucketRow>)| {
            let (blocker, cost_us) = (&self.buckets[at], held.iter().map(|row| row.exposed_us).sum());
            let (bucket, count) = (words::bucket(self.plan, blocker.bucket), held.len());
            let others = if count == 1 { "a full bucket".into() } else { format!("{count} full buckets") };
            Finding {
                kind: "blocking-bucket",
                text: capitalised(format!(
                    "{bucket} fills late and holds up {others}, which exposes {}.",
                    duration(cost_us)
                )),
                advice: "Buckets launch in the plan's order. Use a policy that orders them as they fill, such as \
                    fine-grained, or move the parameter that comes last to a later bucket.",
                bucket: Some(blocker.bucket),
                parameter: blocker.last_parameter.clone(),
                cost_us,
                ..Finding::default()
            }
        };
        let worst = costliest(held_by.into_iter().map(finding).collect(), 1).pop();
        worst.filter(|finding| finding.cost_us >= self.notable_exposure_us())
    }

    /// A scaler skips a few steps while it finds its scale. That is over if none of the latest is among them.
    fn overflows(&self) -> Option<Finding> {
        let latest = &self.ticks[self.ticks.len().checked_sub(MIN_STEPS)?..];
        let share = self.ticks.iter().filter(|tick| tick.is_wasted()).count() as f64 / self.ticks.len() as f64;
        (share >= OFTEN_SKIPPED_SHARE && latest.iter().any(Tick::is_wasted)).then(|| Finding {
            kind: "overflows",
            text: format!("Gradients overflow in {} of steps, which are then wasted.", percent(share)),
            advice: "Start the loss scale lower or grow it less often. If it keeps falling, the loss itself is not \
                finite: try bfloat16 or a lower learning rate.",
            cost_us: share * self.step_us,
            ..Finding::default()
        })
    }
}

fn late_rank(rank: usize, late: &Lateness) -> Finding {
    let (cause, advice) = if late.slower_us >= late.median_us * CLEAR_CAUSE_SHARE {
        ("Its backward takes longer than the others'", SLOW_RANK_ADVICE)
    } else if late.slower_us > late.median_us * (1.0 - CLEAR_CAUSE_SHARE) {
        ("It is slower both before backward and in it", SLOW_RANK_ADVICE)
    } else {
        (
            "It starts backward after the others",
            "Look at what it does between steps: loading data, forward, logging or saving. No policy helps.",
        )
    };
    let (place, often) = (if late.is_last { "last" } else { "late" }, percent(late.share));
    Finding {
        kind: "late-rank",
        text: format!("Rank {rank} is {place} in {often} of steps, by {}. {cause}.", duration(late.median_us)),
        advice,
        rank: Some(rank),
        cost_us: late.share * late.median_us,
        ..Finding::default()
    }
}

fn costliest(mut findings: Vec<Finding>, most: usize) -> Vec<Finding> {
    findings.sort_by(|a, b| b.cost_us.total_cmp(&a.cost_us));
    findings.truncate(most);
    findings
}
