//! Findings on the gradients and the weights.

use std::collections::{BTreeMap, BTreeSet};

use bucketline_core::{Incident, IncidentKind, name_ranks};

use super::evidence::{Evidence, MAX_FINDINGS_OF_A_KIND, MIN_STEPS};
use super::finding::{Finding, Topic};
use crate::analysis::incidents::Series;
use crate::analysis::norms::Norms;
use crate::analysis::spread::median;
use crate::analysis::tick::Tick;
use crate::analysis::words::{self, capitalised, count_of, percent};

const OFTEN_SKIPPED_SHARE: f64 = 0.25;
/// A rank's norm is *far* from the others' at this factor, which a batch 25 times as small would give.
const FAR_FACTOR: f64 = 5.0;
/// It is named if it is far in this share of the latest steps with norms, of which there must be a few.
const OFTEN_FAR_SHARE: f64 = 0.75;
const LATEST_NORMS: usize = 32;
const MIN_NORMS: usize = 8;

impl Evidence<'_> {
    /// The gravest first.
    pub(super) fn on_health(&self) -> Vec<Finding> {
        let mut findings = Vec::from_iter(self.incidents.iter().map(|series| self.incident(series)));
        findings.extend(self.odd_norms());
        findings.extend(self.overflows());
        findings.extend(self.skipped_batches());
        findings.into_iter().map(|finding| Finding { topic: Topic::Health, ..finding }).collect()
    }

    fn incident(&self, Series { first, count, last_step }: &Series) -> Finding {
        let Incident { kind, step, rank, parameter } = &**first;
        let text = match (kind, rank) {
            (IncidentKind::ReplicasDiffer, _) => format!(
                "The replicas differ: before step {step}, {parameter} was not the same on rank {} as on the others.",
                rank.unwrap_or(0)
            ),
            (_, Some(rank)) => {
                format!(
                    "The first gradient that was infinite or NaN is that of {parameter}, on rank {rank} in step {step}."
                )
            }
            (_, None) => format!("The gradient of {parameter} overflowed as it was reduced in step {step}."),
        };
        let since = format!(" This has happened in {count} steps, last in step {last_step}.");
        let (kind, advice) = match kind {
            IncidentKind::Nonfinite => (
                "nonfinite-gradient",
                "The step went ahead, so the weights are probably NaN. Resume from an earlier checkpoint, look at that \
                rank's batch, and pass on_nonfinite=\"skip\" to leave such steps out.",
            ),
            IncidentKind::NonfiniteDropped => (
                "nonfinite-gradient",
                "No rank kept that step's gradients. Look at that rank's batch, and at the layers just after that \
                parameter.",
            ),
            IncidentKind::ReplicasDiffer => (
                "replicas-differ",
                "Look for another learning rate or optimizer state on that rank, an optimizer step that it skipped, or \
                a weight that only it wrote or loaded.",
            ),
        };
        Finding {
            kind,
            text: if *count > 1 { text + &since } else { text },
            advice: advice.into(),
            step: Some(*step),
            rank: *rank,
            bucket: self.bucket_of(parameter),
            parameter: Some(parameter.clone()),
            ..Finding::default()
        }
    }

    fn odd_norms(&self) -> Vec<Finding> {
        let all = Norms::of(self.steps, None);
        let mut by_rank = BTreeMap::<_, Vec<_>>::new();
        for (rank, factor) in all.iter().rev().take(LATEST_NORMS).flat_map(factors) {
            by_rank.entry(rank).or_default().push(factor);
        }
        let finding = |(rank, factors): (usize, Vec<f64>)| {
            let factor = median(factors.iter().copied()).filter(|_| factors.len() >= MIN_NORMS)?;
            let is_far = |each: &&f64| if factor > 1.0 { **each >= FAR_FACTOR } else { **each <= 1.0 / FAR_FACTOR };
            let share = factors.iter().filter(is_far).count() as f64 / factors.len() as f64;
            (share >= OFTEN_FAR_SHARE).then(|| self.odd_norm(rank, factor))
        };
        by_rank.into_iter().filter_map(finding).take(MAX_FINDINGS_OF_A_KIND).collect()
    }

    fn odd_norm(&self, rank: usize, factor: f64) -> Finding {
        let size = match factor {
            0.0 => "zero, unlike the other ranks'".into(),
            f64::INFINITY => "not zero, unlike the other ranks'".into(),
            1.0.. => format!("{} times as large as the other ranks'", words::factor(factor)),
            _ => format!("{} times as small as the other ranks'", words::factor(1.0 / factor)),
        };
        let bucket = self.most_different_bucket(rank).filter(|_| self.plan.buckets.len() > 1);
        let place = bucket.map(|at| format!(" The difference is greatest in {}.", words::bucket(self.plan, at)));
        Finding {
            kind: "odd-norm",
            text: format!("The norm of rank {rank}'s gradient is {size}.{}", place.unwrap_or_default()),
            advice: "Check that rank's data and labels, and whether it scales or averages its loss as the others do."
                .into(),
            rank: Some(rank),
            bucket,
            ..Finding::default()
        }
    }

    /// In the last step under the plan in which that rank has norms.
    fn most_different_bucket(&self, rank: usize) -> Option<usize> {
        let mut steps = self.steps.iter().rev().take(self.plan_steps);
        let step = steps.find(|step| step.ranks.get(rank).is_some_and(|own| own.gradient_norm().is_some()))?;
        let difference = |(at, own): (usize, Option<f32>)| {
            let others = step.ranks.iter().enumerate().filter(|(other, _)| *other != rank);
            let usual = median(others.filter_map(|(_, other)| other.buckets.get(at)?.norm).map(f64::from))?;
            Some((at, (f64::from(own?) - usual).abs()))
        };
        let differences = step.ranks[rank].buckets.iter().map(|own| own.norm).enumerate().filter_map(difference);
        differences.max_by(|a, b| a.1.total_cmp(&b.1)).map(|(at, _)| at).filter(|&at| at < self.plan.buckets.len())
    }

    /// A scaler skips a few steps while it finds its scale. That is over if none of the latest is among them.
    fn overflows(&self) -> Option<Finding> {
        let latest = &self.ticks[self.ticks.len().checked_sub(MIN_STEPS)?..];
        let has_no_scaler = |series: &Series| series.first.kind != IncidentKind::ReplicasDiffer;
        if self.incidents.iter().any(|series| has_no_scaler(series) && series.last_step >= latest[0].step) {
            return None;
        }
        let share = self.ticks.iter().filter(|tick| tick.is_wasted()).count() as f64 / self.ticks.len() as f64;
        (share >= OFTEN_SKIPPED_SHARE && latest.iter().any(Tick::is_wasted)).then(|| Finding {
            kind: "overflows",
            text: format!("Gradients overflow in {} of steps, which are then wasted.", percent(share)),
            advice: "Start the loss scale lower or grow it less often. If it keeps falling, the loss itself is not \
                finite: try bfloat16 or a lower learning rate."
                .into(),
            ..Finding::default()
        })
    }

    fn skipped_batches(&self) -> Option<Finding> {
        let last = self.ticks.iter().rfind(|tick| tick.skipped_batches > 0)?.step;
        let batches = count_of(self.ticks.iter().map(|tick| tick.skipped_batches).sum(), "batch", "batches");
        let skipping = self.steps.iter().flat_map(|step| &step.ranks).filter(|rank| rank.skipped_batch);
        let ranks = Vec::from_iter(BTreeSet::from_iter(skipping.map(|rank| rank.rank)));
        let (who, steps) = (if ranks.is_empty() { "ranks".into() } else { name_ranks(&ranks) }, self.ticks.len());
        Some(Finding {
            kind: "skipped-batches",
            text: capitalised(format!(
                "{who} skipped {batches} in {}, last in step {last}.",
                count_of(steps, "step", "steps")
            )),
            advice: "A skipped batch's samples are not trained on. Find out why the script drops them, such as bad \
                samples or too little memory."
                .into(),
            step: Some(last),
            rank: ranks.first().copied().filter(|_| ranks.len() == 1),
            ..Finding::default()
        })
    }
}

/// Each rank's norm over the middle of the others'. Of two middles it takes the nearer, so that one odd rank among
/// three does not make the other two look odd. Of two ranks only the greater can be called odd.
fn factors(norms: &Norms) -> Vec<(usize, f64)> {
    let known = || norms.ranks.iter().enumerate().filter_map(|(rank, norm)| Some((rank, f64::from((*norm)?))));
    let mut sorted = Vec::from_iter(known().map(|(_, norm)| norm));
    sorted.sort_unstable_by(f64::total_cmp);
    let factor = |norm: f64| {
        let (lower, upper) = (sorted[(sorted.len() - 1) / 2], sorted[sorted.len() / 2]);
        let usual = if norm > lower || sorted.len() == 2 { lower } else { upper };
        if norm == usual { 1.0 } else { norm / usual }
    };
    known().filter(|_| sorted.len() > 1).map(|(rank, norm)| (rank, factor(norm))).collect()
}
