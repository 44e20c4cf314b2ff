//! The interface `plans`.

use wasmtime::component::Resource;
use wasmtime::{Result, ensure};

use super::state::Call;
use crate::bindings::bucketline::policy::plans::{self, PlanBuilder};
use crate::limits;

impl plans::Host for Call {}

impl plans::HostPlanBuilder for Call {
    fn add_bucket(&mut self, _: Resource<PlanBuilder>, positions: Vec<u32>) -> Result<()> {
        let limit = limits::plan_length(self.facts.parameters.len());
        self.plan.entries += positions.len();
        ensure!(
            self.plan.entries <= limit && self.plan.buckets.len() < limit,
            "its plan for {} parameters grew past {limit} buckets or entries; add each parameter once",
            self.facts.parameters.len()
        );
        self.plan.buckets.push(positions.into_iter().map(|position| position as usize).collect());
        Ok(())
    }

    fn call_again_after(&mut self, _: Resource<PlanBuilder>, steps: u32) -> Result<()> {
        self.plan.again_after = Some(steps);
        self.host_calls.count(0)
    }

    fn drop(&mut self, _: Resource<PlanBuilder>) -> Result<()> {
        Ok(())
    }
}
