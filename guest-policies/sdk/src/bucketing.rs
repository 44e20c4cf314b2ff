//! What a bucketing policy implements.

use schemars::JsonSchema;
use serde::de::DeserializeOwned;

use crate::Model;
use crate::bindings::base::bucketline::policy::plans::PlanBuilder;

/// Decides which parameters share a bucket, and the order of the buckets.
///
/// The type is its own config: its fields are the keys, and their doc comments describe them in the schema. The value
/// lasts from call to call, so a field marked `#[serde(skip)]` can hold state.
pub trait Bucketing: DeserializeOwned + JsonSchema + 'static {
    /// Runs once, after the config is read. An error refuses the config.
    fn start(&mut self) -> Result<(), String> {
        Ok(())
    }

    /// Puts each of the model's parameters in one bucket. An error is shown to the user.
    fn plan(&mut self, model: &Model, plan: &mut Plan) -> Result<(), String>;
}

/// The plan being written.
pub struct Plan<'call>(pub(crate) &'call PlanBuilder);

impl Plan<'_> {
    /// Appends a bucket of parameters of one [kind](crate::Parameter::kind), given by their
    /// [positions](crate::Parameter::position). Buckets launch in the order in which they were added.
    pub fn add_bucket(&mut self, positions: &[u32]) {
        self.0.add_bucket(positions);
    }

    /// Asks for one more call, with [timings](Model::timed_steps), once this plan has run for so many steps. Training
    /// goes on during that call. If it writes the same plan, nothing changes.
    pub fn call_again_after(&mut self, steps: u32) {
        self.0.call_again_after(steps);
    }
}
