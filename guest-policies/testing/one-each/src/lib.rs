//! A bucketing policy.

use bucketline_policy::{Bucketing, Model, Plan, export_bucketing};

/// A bucket for each parameter.
#[derive(serde::Deserialize, schemars::JsonSchema)]
struct OneEach {
    /// Launch the buckets against the order of arrival.
    #[serde(default)]
    reverse: bool,
}

impl Bucketing for OneEach {
    fn plan(&mut self, model: &Model, plan: &mut Plan) -> Result<(), String> {
        let mut positions: Vec<u32> = model.parameters().map(|parameter| parameter.position()).collect();
        if self.reverse {
            positions.reverse();
        }
        for position in positions {
            plan.add_bucket(&[position]);
        }
        Ok(())
    }
}

export_bucketing!(OneEach);
