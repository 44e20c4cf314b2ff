//! The host's side of the interfaces that a guest imports.

use std::collections::HashMap;

use bucketline_reducer::{Layout, ModelFacts, ParameterFacts};
use log::Level;
use wasmtime::component::Resource;
use wasmtime::{Result, ensure, format_err};

use crate::bindings::bucketline::policy::facts::{self, Model};
use crate::bindings::bucketline::policy::log as log_interface;
use crate::bindings::bucketline::policy::plans::{self, PlanBuilder};
use crate::guest_log::{GuestLog, printable};
use crate::limits::{self, Footprint, HostCalls};

/// What the host keeps for an instance.
#[derive(Default)]
pub struct HostState {
    /// Lasts as long as the instance.
    pub footprint: Footprint,
    /// Replaced for each call.
    pub call: Call,
}

/// What the guest reads and writes during one call.
///
/// A call lends at most one model and one plan builder, so their handles need no table.
#[derive(Default)]
pub struct Call {
    parameters: Vec<ParameterFacts>,
    kinds: Vec<u32>,
    ranks: usize,
    hosts: usize,
    host_calls: HostCalls,
    entries: usize,
    /// The plan so far.
    pub buckets: Vec<Vec<usize>>,
    /// The log so far.
    pub log: GuestLog,
    /// Kept apart from the log, whose cap must not cost a fault its explanation.
    pub last_error: Option<String>,
}

impl Call {
    /// A call that plans `model`.
    pub fn planning(model: &ModelFacts) -> Self {
        let mut numbers = HashMap::new();
        let kinds = model.parameters.iter().map(|ParameterFacts { parameter, .. }| {
            let next = numbers.len() as u32;
            *numbers.entry((parameter.dtype, parameter.device, parameter.layout)).or_insert(next)
        });
        Self {
            kinds: kinds.collect(),
            parameters: model.parameters.clone(),
            ranks: model.ranks,
            hosts: model.hosts,
            ..Self::default()
        }
    }

    fn number(&mut self, number: usize) -> Result<u32> {
        self.host_calls.count(0)?;
        Ok(number.try_into()?)
    }

    fn facts(&mut self, position: u32) -> Result<&ParameterFacts> {
        self.host_calls.count(0)?;
        self.parameters.get(position as usize).ok_or_else(|| {
            format_err!("it asked about parameter {position}, but there are only {}", self.parameters.len())
        })
    }

    fn write(&mut self, level: Level, message: &str) -> Result<()> {
        self.host_calls.count(message.len())?;
        self.log.push(level, message);
        Ok(())
    }
}

impl facts::Host for Call {}

impl facts::HostModel for Call {
    fn ranks(&mut self, _: Resource<Model>) -> Result<u32> {
        self.number(self.ranks)
    }

    fn hosts(&mut self, _: Resource<Model>) -> Result<u32> {
        self.number(self.hosts)
    }

    fn parameter_count(&mut self, _: Resource<Model>) -> Result<u32> {
        self.number(self.parameters.len())
    }

    fn name(&mut self, _: Resource<Model>, position: u32) -> Result<String> {
        Ok(self.facts(position)?.parameter.name.clone())
    }

    fn shape(&mut self, _: Resource<Model>, position: u32) -> Result<Vec<u64>> {
        Ok(self.facts(position)?.parameter.shape.iter().map(|&length| length as u64).collect())
    }

    fn bytes(&mut self, _: Resource<Model>, position: u32) -> Result<u64> {
        Ok(self.facts(position)?.parameter.bytes() as u64)
    }

    fn element_type(&mut self, _: Resource<Model>, position: u32) -> Result<String> {
        Ok(self.facts(position)?.parameter.dtype.to_string())
    }

    fn device(&mut self, _: Resource<Model>, position: u32) -> Result<String> {
        Ok(self.facts(position)?.parameter.device.to_string())
    }

    fn is_sparse(&mut self, _: Resource<Model>, position: u32) -> Result<bool> {
        Ok(self.facts(position)?.parameter.layout == Layout::Sparse)
    }

    fn kind(&mut self, _: Resource<Model>, position: u32) -> Result<u32> {
        self.facts(position)?;
        Ok(self.kinds[position as usize])
    }

    fn arrival_us(&mut self, _: Resource<Model>, position: u32) -> Result<Option<u64>> {
        Ok(self.facts(position)?.arrival_us)
    }

    fn drop(&mut self, _: Resource<Model>) -> Result<()> {
        Ok(())
    }
}

impl plans::Host for Call {}

impl plans::HostPlanBuilder for Call {
    fn add_bucket(&mut self, _: Resource<PlanBuilder>, positions: Vec<u32>) -> Result<()> {
        let limit = limits::plan_length(self.parameters.len());
        self.entries += positions.len();
        ensure!(
            self.entries <= limit && self.buckets.len() < limit,
            "its plan for {} parameters grew past {limit} buckets or entries; add each parameter once",
            self.parameters.len()
        );
        self.buckets.push(positions.into_iter().map(|position| position as usize).collect());
        Ok(())
    }

    fn drop(&mut self, _: Resource<PlanBuilder>) -> Result<()> {
        Ok(())
    }
}

impl log_interface::Host for Call {
    fn debug(&mut self, message: String) -> Result<()> {
        self.write(Level::Debug, &message)
    }

    fn info(&mut self, message: String) -> Result<()> {
        self.write(Level::Info, &message)
    }

    fn warn(&mut self, message: String) -> Result<()> {
        self.write(Level::Warn, &message)
    }

    fn error(&mut self, message: String) -> Result<()> {
        self.last_error = Some(printable(&message));
        self.write(Level::Error, &message)
    }
}
