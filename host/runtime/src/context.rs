//! What all collectives of one step on one rank have in common.

use std::sync::Arc;
use std::time::Instant;

use bucketline_core::StepOptions;

use crate::custom::CustomStep;

#[derive(Clone)]
pub struct Context {
    pub step: u64,
    pub options: StepOptions,
    pub started: Instant,
    /// Given if the plan has custom recipes.
    pub custom: Option<Arc<CustomStep>>,
    /// Whether the trainer acts on results that are not finite.
    pub checks_results: bool,
}

impl Context {
    pub fn now_us(&self) -> u64 {
        self.started.elapsed().as_micros() as u64
    }

    /// What errors call a collective of this step.
    pub fn name(&self, what: &str) -> String {
        format!("step {}, {what}", self.step)
    }
}
