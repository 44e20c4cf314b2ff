//! The interface `facts`.

use std::collections::HashMap;

use bucketline_core::{BucketFacts, Layout, ModelFacts, ParameterFacts, StepFacts};
use wasmtime::component::Resource;
use wasmtime::{Result, format_err};

use super::state::{Call, Facts};
use crate::bindings::bucketline::policy::facts::{self, Model};

impl Facts {
    /// Those of `model`.
    pub fn new(model: &ModelFacts) -> Self {
        let mut numbers = HashMap::new();
        let kinds = model.parameters.iter().map(|ParameterFacts { parameter, .. }| {
            let next = numbers.len() as u32;
            *numbers.entry((parameter.dtype, parameter.device, parameter.layout)).or_insert(next)
        });
        let ModelFacts { parameters, ranks, hosts, timed_steps } = model.clone();
        Self { kinds: kinds.collect(), parameters, ranks, hosts, timed_steps }
    }
}

impl Call {
    fn parameter(&mut self, position: u32) -> Result<&ParameterFacts> {
        self.host_calls.count(0)?;
        let parameters = &self.facts.parameters;
        let missing = || format_err!("it asked about parameter {position}, but there are only {}", parameters.len());
        parameters.get(position as usize).ok_or_else(missing)
    }

    fn timed_step(&mut self, step: u32) -> Result<&StepFacts> {
        self.host_calls.count(0)?;
        let steps = &self.facts.timed_steps;
        let missing = || format_err!("it asked about timed step {step}, but there are only {}", steps.len());
        steps.get(step as usize).ok_or_else(missing)
    }

    fn timed_bucket(&mut self, step: u32, bucket: u32) -> Result<&BucketFacts> {
        let buckets = &self.timed_step(step)?.buckets;
        let missing = || format_err!("it asked about timed bucket {bucket}, but there are only {}", buckets.len());
        buckets.get(bucket as usize).ok_or_else(missing)
    }
}

impl facts::Host for Call {}

impl facts::HostModel for Call {
    fn ranks(&mut self, _: Resource<Model>) -> Result<u32> {
        self.number(self.facts.ranks)
    }

    fn hosts(&mut self, _: Resource<Model>) -> Result<u32> {
        self.number(self.facts.hosts)
    }

    fn parameter_count(&mut self, _: Resource<Model>) -> Result<u32> {
        self.number(self.facts.parameters.len())
    }

    fn name(&mut self, _: Resource<Model>, position: u32) -> Result<String> {
        Ok(self.parameter(position)?.parameter.name.clone())
    }

    fn shape(&mut self, _: Resource<Model>, position: u32) -> Result<Vec<u64>> {
        Ok(self.parameter(position)?.parameter.shape.iter().map(|&length| length as u64).collect())
    }

    fn bytes(&mut self, _: Resource<Model>, position: u32) -> Result<u64> {
        Ok(self.parameter(position)?.parameter.bytes() as u64)
    }

    fn element_type(&mut self, _: Resource<Model>, position: u32) -> Result<String> {
        Ok(self.parameter(position)?.parameter.dtype.to_string())
    }

    fn device(&mut self, _: Resource<Model>, position: u32) -> Result<String> {
        Ok(self.parameter(position)?.parameter.device.to_string())
    }

    fn is_sparse(&mut self, _: Resource<Model>, position: u32) -> Result<bool> {
        Ok(self.parameter(position)?.parameter.layout == Layout::Sparse)
    }

    fn kind(&mut self, _: Resource<Model>, position: u32) -> Result<u32> {
        self.parameter(position)?;
        Ok(self.facts.kinds[position as usize])
    }

    fn arrival_us(&mut self, _: Resource<Model>, position: u32) -> Result<Option<u64>> {
        Ok(self.parameter(position)?.arrival_us)
    }

    fn usage(&mut self, _: Resource<Model>, position: u32) -> Result<Option<f32>> {
        Ok(self.parameter(position)?.usage)
    }

    fn reported(&mut self, _: Resource<Model>, position: u32, name: String) -> Result<Option<f32>> {
        Ok(self.parameter(position)?.reported.iter().find(|(known, _)| *known == name).map(|&(_, mean)| mean))
    }

    fn timed_steps(&mut self, _: Resource<Model>) -> Result<u32> {
        self.number(self.facts.timed_steps.len())
    }

    fn backward_us(&mut self, _: Resource<Model>, step: u32) -> Result<u64> {
        Ok(self.timed_step(step)?.backward_us)
    }

    fn exposed_us(&mut self, _: Resource<Model>, step: u32) -> Result<u64> {
        Ok(self.timed_step(step)?.exposed_us)
    }

    fn bucket(&mut self, _: Resource<Model>, position: u32) -> Result<Option<u32>> {
        Ok(self.parameter(position)?.bucket.map(u32::try_from).transpose()?)
    }

    fn ready_us(&mut self, _: Resource<Model>, step: u32, bucket: u32) -> Result<u64> {
        Ok(self.timed_bucket(step, bucket)?.ready_us)
    }

    fn transfer_us(&mut self, _: Resource<Model>, step: u32, bucket: u32) -> Result<u64> {
        Ok(self.timed_bucket(step, bucket)?.transfer_us)
    }

    fn bytes_sent(&mut self, _: Resource<Model>, step: u32, bucket: u32) -> Result<u64> {
        Ok(self.timed_bucket(step, bucket)?.bytes_sent)
    }

    fn drop(&mut self, _: Resource<Model>) -> Result<()> {
        Ok(())
    }
}
