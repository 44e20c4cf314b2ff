//! A plan as a trainer sees it.

use bucketline_core::{BucketRecord, PlanRecord};

/// Which gradients are reduced together, and in what order. It is the same on every rank.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Plan {
    /// Grows with each new plan. Version 0 is made from the declared parameters, before a step has shown their order.
    pub version: u64,
    /// The bucketing policy's name.
    pub bucketing: String,
    /// The reduction policy's name.
    pub reduction: String,
    /// The buckets in launch order. Parameters that have had no gradient yet come last.
    pub buckets: Vec<Bucket>,
}

/// One bucket of a [`Plan`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Bucket {
    /// The names of its parameters.
    pub parameters: Vec<String>,
    /// The size of their gradients when dense.
    pub bytes: u64,
}

impl Plan {
    pub(super) fn of(record: &PlanRecord) -> Self {
        let bucket = |bucket: &BucketRecord| Bucket { parameters: bucket.parameters.clone(), bytes: bucket.bytes };
        Self {
            version: record.version,
            bucketing: record.bucketing.clone(),
            reduction: record.reduction.clone(),
            buckets: record.buckets.iter().map(bucket).collect(),
        }
    }
}
