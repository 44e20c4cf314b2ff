use bucketline_policy::{Bucketing, Model, Plan, export_bucketing};

/// Cuts the parameters, in arrival order, into buckets of a fixed number.
#[derive(serde::Deserialize, schemars::JsonSchema)]
struct ByCount {
    /// The most parameters in a bucket.
    #[serde(default = "default_count")]
    count: std::num::NonZeroU32,
}

fn default_count() -> std::num::NonZeroU32 {
    8.try_into().expect("8 is not 0")
}

impl Bucketing for ByCount {
    fn plan(&mut self, model: &Model, plan: &mut Plan) -> Result<(), String> {
        let positions: Vec<u32> = model.parameters().map(|parameter| parameter.position()).collect();
        // Only parameters of one kind (type, device and layout) may share a bucket.
        for run in positions.chunk_by(|&a, &b| model.parameter(a).kind() == model.parameter(b).kind()) {
            for bucket in run.chunks(self.count.get() as usize) {
                plan.add_bucket(bucket);
            }
        }
        Ok(())
    }
}

export_bucketing!(ByCount);
