//! A bucketing policy that is a component.

use std::fmt;

use bucketline_reducer::{Bucketing, ModelFacts, PolicyError};
use serde_json::Value;

use crate::LoadError;
use crate::compile::{Compiled, compile};
use crate::guest_log::printable;
use crate::instance::Instance;

/// A bucketing policy that runs in the sandbox.
///
/// The guest keeps its state from plan to plan. A fault loses that state: the next plan starts a new instance with the
/// same config.
pub struct BucketingPolicy {
    name: String,
    compiled: Compiled,
    config: String,
    config_schema: Value,
    instance: Option<Instance>,
}

impl BucketingPolicy {
    /// Compiles and starts `component`, and gives it `config`, a JSON object. `name` is shown in plans and the log.
    ///
    /// Compiling is bounded only by the component's length, not in time or memory.
    pub fn load(name: &str, component: &[u8], config: &Value) -> Result<Self, LoadError> {
        let compiled = compile(component)?;
        if !config.is_object() {
            let found = printable(&config.to_string());
            return Err(LoadError::Config(format!("{found} is not a JSON object; give {{}} for the defaults")));
        }
        let config = config.to_string();
        let mut instance = Instance::start(name, &compiled, &config).map_err(load_error)?;
        let config_schema = serde_json::from_str(&instance.schema().map_err(load_error)?)
            .map_err(|error| LoadError::Fault(format!("its config schema is not JSON ({error})")))?;
        Ok(Self { name: name.into(), compiled, config, config_schema, instance: Some(instance) })
    }

    /// The JSON Schema by which the policy describes its config.
    pub fn config_schema(&self) -> &Value {
        &self.config_schema
    }
}

impl Bucketing for BucketingPolicy {
    fn name(&self) -> &str {
        &self.name
    }

    fn plan(&mut self, model: &ModelFacts) -> Result<Vec<Vec<usize>>, PolicyError> {
        let mut instance = match self.instance.take() {
            Some(instance) => instance,
            None => Instance::start(&self.name, &self.compiled, &self.config)?,
        };
        let plan = instance.plan(model);
        if !matches!(plan, Err(PolicyError::Fault(_))) {
            self.instance = Some(instance);
        }
        plan
    }
}

impl fmt::Debug for BucketingPolicy {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("BucketingPolicy");
        fields.field("name", &self.name).field("config", &self.config).finish_non_exhaustive()
    }
}

fn load_error(error: PolicyError) -> LoadError {
    match error {
        PolicyError::Refused(reason) => LoadError::Config(reason),
        PolicyError::Fault(cause) => LoadError::Fault(cause),
    }
}
