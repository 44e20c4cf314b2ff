//! The `size-cap` policy.

use bucketline_policy::{Bucketing, Model, Plan, Size, export_bucketing};
use schemars::JsonSchema;
use serde::Deserialize;

/// PyTorch's rule: each type and device fills a bucket of its own, which closes once it holds the cap.
#[derive(Deserialize, JsonSchema)]
struct SizeCap {
    /// The size in MiB at which a bucket closes. The default is 25.
    cap_mb: Option<Size>,
    /// The cap of the first bucket of each type and device. The default is `cap_mb` if that is given, else 1.
    first_cap_mb: Option<Size>,
    /// Successive caps, of which the last repeats. Unless empty, it overrides the other keys.
    cap_mb_list: Option<Vec<Size>>,
}

impl SizeCap {
    /// Never empty.
    fn caps(&self) -> Vec<Size> {
        let [first, later] = cap_rule::DEFAULT_CAPS;
        match &self.cap_mb_list {
            Some(caps) if !caps.is_empty() => caps.clone(),
            _ => vec![self.first_cap_mb.or(self.cap_mb).unwrap_or(first), self.cap_mb.unwrap_or(later)],
        }
    }
}

impl Bucketing for SizeCap {
    fn plan(&mut self, model: &Model, plan: &mut Plan) -> Result<(), String> {
        cap_rule::buckets(model, &self.caps()).iter().for_each(|bucket| plan.add_bucket(bucket));
        Ok(())
    }
}

export_bucketing!(SizeCap);
