//! What findings are drawn from.

use std::sync::Arc;

use bucketline_core::{JobRecord, PlanRecord, StepRecord};

use crate::analysis::buckets::BucketRow;
use crate::analysis::incidents::Incidents;
use crate::analysis::ranks::RankRow;
use crate::analysis::tick::Tick;

/// With fewer steps, a pattern cannot be told from chance.
pub(super) const MIN_STEPS: usize = 12;
pub(super) const MAX_FINDINGS_OF_A_KIND: usize = 3;

pub(in crate::analysis) struct Evidence<'a> {
    pub job: Option<&'a JobRecord>,
    pub incidents: &'a Incidents,
    /// That of the last step.
    pub plan: &'a PlanRecord,
    pub ticks: &'a [Tick],
    /// Those of the ticks that are kept whole. The ranks' rows come from them.
    pub steps: &'a [Arc<StepRecord>],
    /// How many of those ran under the plan. The buckets' rows come from them.
    pub plan_steps: usize,
    /// The median.
    pub step_us: f64,
    pub mean_step_us: f64,
    pub buckets: &'a [BucketRow],
    pub ranks: &'a [RankRow],
}

impl Evidence<'_> {
    pub(super) fn bucket_of(&self, parameter: &String) -> Option<usize> {
        self.plan.buckets.iter().position(|bucket| bucket.parameters.contains(parameter))
    }
}
