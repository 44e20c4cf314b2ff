//! Which built-in policy should take time off exposed transfers, and how much.

use bucketline_core::{BucketRecord, Layout, Total};

use super::evidence::Evidence;
use super::finding::Suggestion;
use crate::analysis::buckets::BucketRow;
use crate::analysis::spread::notable_us;
use crate::analysis::words::{duration, percent};

/// A gain is worth a try from this share of a step on.
const LEAST_GAIN_SHARE: f64 = 0.03;
/// A policy that loses less is preferred if it gains this share of what the best one does.
const NEAR_BEST_SHARE: f64 = 0.75;

/// A lossy policy, roughly.
struct Compressor {
    policy: &'static str,
    effect: &'static str,
    bits: f64,
    /// The values that one core packs and unpacks in a microsecond.
    values_per_us: f64,
}

/// The most exact first. `adaptive` may go on to low rank, whose gain depends on the parameters' shapes.
const COMPRESSORS: [Compressor; 3] = [
    Compressor { policy: "half", effect: "rounds to 16 bits", bits: 16.0, values_per_us: 500.0 },
    Compressor { policy: "quantize", effect: "rounds to 8 bits", bits: 8.1, values_per_us: 250.0 },
    Compressor { policy: "adaptive", effect: "compresses as far as the link needs", bits: 4.3, values_per_us: 250.0 },
];

/// A suggestion with the sentence that gives it.
pub(super) struct Advice {
    pub(super) suggestion: Suggestion,
    pub(super) text: String,
}

impl Evidence<'_> {
    /// `regrouped_us` is the most that other buckets could gain.
    pub(super) fn suggest(&self, regrouped_us: f64) -> Option<Advice> {
        // A communication hook sends by its own means, and freezes the plan.
        if self.buckets.iter().all(|row| row.bytes_sent == 0.0) {
            return None;
        }
        let regrouping = (self.plan.bucketing != "auto").then(|| {
            let what = "Try the bucketing policy auto, which fits the buckets to the job and loses nothing. \
                It could gain up to";
            self.advice(Suggestion { role: "bucketing", policy: "auto", gain_us: regrouped_us }, what)
        });
        let mut all =
            Vec::from_iter(regrouping.into_iter().chain(self.compressors().iter().map(|each| self.compress(each))));
        all.retain(|advice| advice.suggestion.gain_us >= notable_us(LEAST_GAIN_SHARE, self.step_us));
        let best_us = all.iter().map(|advice| advice.suggestion.gain_us).fold(0.0, f64::max);
        all.into_iter().find(|advice| advice.suggestion.gain_us >= NEAR_BEST_SHARE * best_us)
    }

    fn advice(&self, suggestion: Suggestion, what: &str) -> Advice {
        let (gain, share) = (duration(suggestion.gain_us), percent(suggestion.gain_us / self.step_us));
        let suggestion = Suggestion { gain_us: suggestion.gain_us.round(), ..suggestion };
        Advice { suggestion, text: format!("{what} {gain}, {share} of a step.") }
    }

    /// Those that could replace the reduction policy. Shared memory is faster than any of them.
    fn compressors(&self) -> &'static [Compressor] {
        let is_mean = |bucket: &BucketRecord| bucket.recipe.total == Total::Mean && bucket.recipe.custom.is_none();
        match self.job {
            _ if self.plan.reduction == "adaptive" || !self.plan.buckets.iter().all(is_mean) => &[],
            Some(job) if job.uses_cuda => &COMPRESSORS[..1],
            Some(job) if job.hosts.len() > 1 => &COMPRESSORS,
            _ => &[],
        }
    }

    fn compress(&self, compressor: &Compressor) -> Advice {
        let Compressor { policy, effect, bits, values_per_us } = *compressor;
        // A device converts a bucket as it packs it.
        let values_per_us = if self.job.is_some_and(|job| job.uses_cuda) { f64::INFINITY } else { values_per_us };
        let compressed = |row: &BucketRow| {
            let bucket = &self.plan.buckets[row.bucket];
            let own = bucket.dtype.real();
            let share = bits / (8 * bucket.recipe.wire.unwrap_or(own).size()) as f64;
            let packing_us = bucket.bytes as f64 / own.size() as f64 / values_per_us;
            let is_changed = bucket.layout == Layout::Dense && share < 1.0;
            if is_changed { share * row.transfer_us.p50 + packing_us } else { row.transfer_us.p50 }
        };
        let gain_us = self.exposure_us(|row| row.transfer_us.p50) - self.exposure_us(compressed);
        let measured_us = self.buckets.iter().map(|row| row.exposed_us).sum();
        let what = format!("Try the reduction policy {policy}, which {effect}. It should gain about");
        self.advice(Suggestion { role: "reduction", policy, gain_us: gain_us.min(measured_us) }, &what)
    }

    /// Replays a usual step, in which the buckets travel one after the other and take those times.
    fn exposure_us(&self, transfer_us: impl Fn(&BucketRow) -> f64) -> f64 {
        let end_us = self.buckets.iter().fold(0.0, |free_us, row| row.ready_us.max(free_us) + transfer_us(row));
        (end_us - self.buckets.iter().map(|row| row.ready_us).fold(0.0, f64::max)).max(0.0)
    }
}
