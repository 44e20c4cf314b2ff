//! The `auto` policy.

mod arrivals;
mod cost;
mod cuts;
mod forecast;
mod measured;
mod sample;
mod tuner;

use bucketline_policy::{Bucketing, Model, Plan, export_bucketing};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::tuner::Tuner;

/// In launch order, each as positions of parameters.
type Buckets = Vec<Vec<u32>>;

/// Starts from PyTorch's rule, times the job, and keeps the buckets under which a step measures shortest.
#[derive(Deserialize, JsonSchema)]
struct Auto {
    #[serde(skip)]
    tuner: Option<Tuner>,
}

impl Bucketing for Auto {
    fn plan(&mut self, model: &Model, plan: &mut Plan) -> Result<(), String> {
        // Without timings the parameters may be others than before, so nothing that was learnt holds.
        let tuner = match self.tuner.take().filter(|_| model.timed_steps().len() > 0) {
            Some(tuner) => tuner.advance(model),
            None => Tuner::new(cap_rule::buckets(model, &cap_rule::DEFAULT_CAPS)),
        };
        tuner.buckets().iter().for_each(|bucket| plan.add_bucket(bucket));
        plan.call_again_after(tuner.steps_to_wait());
        self.tuner = Some(tuner);
        Ok(())
    }
}

export_bucketing!(Auto);
