//! The `adaptive` policy.

mod tuner;

use std::collections::BTreeSet;

use bucketline_policy::{Bucket, Model, Parameter, Recipe, Reduction, Step, TimedStep, Value, export_reduction, log};
use compressors::{low_rank, quantize};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::tuner::{Level, TRIAL_STEPS, Timing, Tuner};

const RANK: u64 = 32;
const FACTOR_BITS: u32 = 8;
const HELD_BACK: &str = "held-back";

/// Stays lossless while little communication is exposed, and otherwise compresses as much as the link needs.
#[derive(Deserialize, JsonSchema)]
struct Adaptive {
    /// The most that a low-rank parameter may hold back, as a multiple of what it delivers in a step. One that holds
    /// back more is quantised instead. With 0, none is low-rank.
    #[serde(default = "default_budget")]
    #[schemars(range(min = 0))]
    error_budget: f32,
    #[serde(skip)]
    tuner: Tuner,
    /// The names of the parameters that have gone beyond the budget.
    #[serde(skip)]
    beyond_budget: BTreeSet<String>,
    #[serde(skip)]
    again_after: Option<u32>,
}

fn default_budget() -> f32 {
    10.0
}

fn median<'call>(model: &Model<'call>, of_step: impl Fn(TimedStep<'call>) -> u64) -> f64 {
    let mut values: Vec<u64> = model.timed_steps().map(of_step).collect();
    values.sort_unstable();
    values[values.len() / 2] as f64
}

impl Adaptive {
    fn learn(&mut self, model: &Model) {
        let buckets = model.parameters().filter_map(Parameter::bucket).max().map_or(0, |last| last + 1);
        let timing = Timing {
            backward: median(model, TimedStep::backward_us),
            exposed: median(model, TimedStep::exposed_us),
            transfer: median(model, |step| (0..buckets).map(|bucket| step.transfer_us(bucket)).sum()),
        };
        let is_beyond =
            |parameter: &Parameter| parameter.reported(HELD_BACK).is_some_and(|held| held > self.error_budget);
        let beyond: Vec<_> = model.parameters().filter(is_beyond).map(Parameter::name).collect();
        self.beyond_budget.extend(beyond);
        let before = self.tuner.level;
        self.again_after = Some(self.tuner.update(timing));
        if self.tuner.level != before {
            log::debug(&format!(
                "from {before:?} to {:?}, with {:.0} ms exposed",
                self.tuner.level,
                timing.exposed / 1e3
            ));
        }
    }

    fn program<'step>(&self, parameter: Parameter, step: &'step Step) -> Option<Value<'step>> {
        let shape = step.gradient().shape();
        // The factors must take fewer bytes than 4 bits a value do.
        let pays = (shape.rows + shape.columns) * RANK * u64::from(FACTOR_BITS) < shape.size() * 3;
        match self.tuner.level {
            Level::Exact => None,
            Level::EightBits => quantize(step, 8),
            Level::LowRank if pays && self.error_budget > 0.0 && !self.beyond_budget.contains(&parameter.name()) => {
                let sent = low_rank(step, RANK, Some(FACTOR_BITS))?;
                let square = |value: Value<'step>| (value * value).sum();
                let delivered = square(sent.own_factor).maximum(step.constant(1e-30));
                step.report(HELD_BACK, (square(sent.residual) / delivered).sqrt());
                Some(sent.result)
            }
            Level::FourBits | Level::LowRank => quantize(step, 4),
        }
    }
}

impl Reduction for Adaptive {
    fn start(&mut self) -> Result<(), String> {
        if self.error_budget >= 0.0 { Ok(()) } else { Err("`error_budget`: give a number that is not negative".into()) }
    }

    fn recipes(&mut self, model: &Model, buckets: &[Bucket]) -> Result<Vec<Recipe>, String> {
        // Shared memory is faster than any compression.
        if model.hosts() > 1 {
            self.again_after.get_or_insert(TRIAL_STEPS);
        }
        if model.timed_steps().len() > 0 {
            self.learn(model);
        }
        let recipe = |bucket| Recipe::programs(bucket, |parameter, step| self.program(parameter, step));
        Ok(buckets.iter().map(recipe).collect())
    }

    fn call_again_after(&self) -> Option<u32> {
        self.again_after
    }
}

export_reduction!(Adaptive);
