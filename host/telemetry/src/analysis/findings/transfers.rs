//! Findings on transfers that backward does not hide.

use std::collections::BTreeMap;

use bucketline_core::{Layout, StepRecord};

use super::evidence::{Evidence, MIN_STEPS};
use super::finding::{Finding, costliest};
use crate::analysis::buckets::BucketRow;
use crate::analysis::spread::{median, notable_us};
use crate::analysis::tick::exposed_transfer_us;
use crate::analysis::words::{self, capitalised, duration, percent};

const EXPOSED_SHARE_OF_STEP: f64 = 0.1;
/// Below this size a bucket's time is mostly that of meeting, not of moving bytes.
const SMALL_BUCKET_BYTES: f64 = 256.0 * 1024.0;
const MANY_BUCKETS: usize = 8;
const ACCUMULATE: &str = "Reduce less often: use larger batches, or accumulate gradients over several with no_sync().";
const SHARDED: &str = "Reduce less often: use larger batches, or accumulate gradients with \
    set_requires_gradient_sync(False). On several hosts, shard within each host and replicate between them. A reduction \
    policy such as quantize can then run between the replicas.";

impl Evidence<'_> {
    fn notable_exposure_us(&self) -> f64 {
        notable_us(EXPOSED_SHARE_OF_STEP, self.step_us)
    }

    pub(super) fn on_transfers(&self) -> Vec<Finding> {
        // A new plan's few steps count only if the steps before them show the same.
        let of_step = |step: &StepRecord| {
            let ranks = step.ranks.iter().filter(|rank| !rank.buckets.is_empty());
            ranks
                .map(|rank| rank.buckets.iter().map(|each| exposed_transfer_us(rank, each) as f64).sum())
                .reduce(f64::min)
        };
        let latest_us = || median(self.steps.iter().rev().take(MIN_STEPS).filter_map(|step| of_step(step)));
        if self.plan_steps < MIN_STEPS && latest_us().is_none_or(|us| us < self.notable_exposure_us()) {
            return Vec::new();
        }
        // FSDP chooses its buckets and their order, and a policy would shorten only a part of each transfer.
        if self.buckets.iter().any(|row| row.gather_us.is_some()) {
            let advise = |finding| Finding { advice: SHARDED.into(), suggestion: None, ..finding };
            return Vec::from_iter(self.exposed_transfer().map(advise));
        }
        self.exposed_transfer().into_iter().chain(self.blocking_bucket()).collect()
    }

    fn exposed_transfer(&self) -> Option<Finding> {
        let cost_us = self.buckets.iter().map(|row| row.exposed_us).sum::<f64>();
        let worst = self.buckets.iter().max_by(|a, b| a.exposed_us.total_cmp(&b.exposed_us));
        let worst = worst.filter(|_| cost_us >= self.notable_exposure_us())?;
        let (total, share) = (duration(cost_us), percent(cost_us / self.step_us));
        let (bucket, own) = (words::bucket(self.plan, worst.bucket), duration(worst.exposed_us));
        let (remedy, regrouped_us) = self.remedy(worst, cost_us);
        let (suggestion, advice) = self.suggest(regrouped_us).map(|advice| (advice.suggestion, advice.text)).unzip();
        Some(Finding {
            kind: "exposed-transfer",
            text: format!(
                "Transfers after backward take {total}, {share} of a step. The longest is {bucket}, at {own}."
            ),
            advice: advice.unwrap_or_else(|| remedy.into()),
            bucket: Some(worst.bucket),
            parameter: worst.last_parameter.clone(),
            suggestion,
            cost_us,
            ..Finding::default()
        })
    }

    /// What to do where no policy is suggested, and the most that other buckets could gain.
    fn remedy(&self, worst: &BucketRow, total_us: f64) -> (&'static str, f64) {
        let bucket = &self.plan.buckets[worst.bucket];
        let exposed = Vec::from_iter(self.buckets.iter().filter(|row| row.exposed_us > 0.0));
        let usual_bytes = median(exposed.iter().map(|row| self.plan.buckets[row.bucket].bytes as f64)).unwrap_or(0.0);
        let (dominates, members) = (worst.exposed_us >= total_us / 2.0, bucket.parameters.len() as f64);
        if bucket.layout == Layout::Sparse && dominates {
            let remedy = "It is sparse, so its cost follows the rows touched. If most are, try sparse=False on that \
                table; else accumulate gradients over several batches with no_sync().";
            (remedy, 0.0)
        } else if self.plan.bucketing == "auto" {
            (ACCUMULATE, 0.0)
        } else if !dominates && exposed.len() >= MANY_BUCKETS && usual_bytes < SMALL_BUCKET_BYTES {
            ("Many small buckets each pay for a meeting of the ranks. Try a larger cap.", total_us - worst.exposed_us)
        } else if dominates && members > 1.0 {
            // All but its last parameter could travel while it fills.
            let gain_us = (worst.exposed_us * (1.0 - 1.0 / members)).min(worst.ready_us - worst.first_us);
            ("Try a smaller cap, so that most of that bucket leaves while backward still runs.", gain_us)
        } else {
            (ACCUMULATE, 0.0)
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
                    fine-grained, or move the parameter that comes last to a later bucket."
                    .into(),
                bucket: Some(blocker.bucket),
                parameter: blocker.last_parameter.clone(),
                cost_us,
                ..Finding::default()
            }
        };
        let worst = costliest(held_by.into_iter().map(finding).collect(), 1).pop();
        worst.filter(|finding| finding.cost_us >= self.notable_exposure_us())
    }
}
