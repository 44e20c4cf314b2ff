//! The library of policies.

use bucketline_core::{Bucketing, Codec, Component, Library, PolicyInfo, Reducing, Refusal, World};
use parking_lot::Mutex;
use serde_json::Value;

use crate::compiled::{Loader, Options};
use crate::error::LoadError;
use crate::instance::{self, Runner};
use crate::policies::{CustomCodec, Planner};
use crate::uploads::Uploads;
use crate::{builtin, component, config, contract};

/// Keeps, compiles and starts policies. A process should have one, since it holds the compiled code.
pub struct Sandbox {
    loader: Loader,
    uploads: Mutex<Uploads>,
}

impl Sandbox {
    /// One with the built-in policies. Nothing is compiled until it is needed.
    pub fn new(options: Options) -> Self {
        Self { loader: Loader::new(options), uploads: Mutex::default() }
    }

    /// Checks and compiles `component`, which need not be in this library and is not added to it.
    pub fn describe(&self, component: &Component) -> Result<PolicyInfo, Refusal> {
        let describe = || {
            let compiled = self.loader.load(component)?;
            Ok(PolicyInfo {
                name: component.name.clone(),
                sha256: component.sha256.clone(),
                bytes: component.bytes.len(),
                world: compiled.world,
                builtin: builtin::name_of(&component.bytes) == Some(&component.name),
                config_schema: instance::config_schema(&compiled)?,
            })
        };
        describe().map_err(|error: LoadError| error.refusal(&component.name))
    }

    fn start(&self, component: &Component, config: &Value, wanted: World) -> Result<Runner, Refusal> {
        let start = || {
            let compiled = self.loader.load(component)?;
            let found = compiled.world;
            if found != wanted && (found, wanted) != (World::CustomReduction, World::Reduction) {
                return Err(LoadError::WrongWorld { found, wanted });
            }
            config::check(config, &instance::config_schema(&compiled)?)?;
            Runner::start(compiled, config.to_string())
        };
        start().map_err(|error| error.refusal(&component.name))
    }
}

impl Library for Sandbox {
    fn list(&self) -> Result<Vec<PolicyInfo>, Refusal> {
        let builtins = builtin::names().filter_map(builtin::find).map(|builtin| self.describe(&builtin));
        let mut policies = builtins.collect::<Result<Vec<_>, _>>()?;
        policies.extend(self.uploads.lock().latest());
        Ok(policies)
    }

    fn upload(&self, name: &str, bytes: Vec<u8>) -> Result<PolicyInfo, Refusal> {
        contract::check_header(&bytes).map_err(|error| error.refusal(name))?;
        let component = component(name, bytes);
        self.uploads.lock().admit(&component)?;
        let info = self.describe(&component)?;
        self.uploads.lock().add(component, info.clone())?;
        Ok(info)
    }

    fn find(&self, name: &str, sha256: Option<&str>) -> Result<Component, Refusal> {
        self.uploads.lock().find(name, sha256)
    }

    fn bucketing(&self, component: &Component, config: &Value) -> Result<Box<dyn Bucketing>, Refusal> {
        Ok(Box::new(Planner::new(self.start(component, config, World::Bucketing)?)))
    }

    fn reducing(&self, component: &Component, config: &Value) -> Result<Box<dyn Reducing>, Refusal> {
        Ok(Box::new(Planner::new(self.start(component, config, World::Reduction)?)))
    }

    fn codec(&self, component: &Component, config: &Value) -> Result<Box<dyn Codec>, Refusal> {
        let start = || self.start(component, config, World::CustomReduction);
        Ok(Box::new(CustomCodec { encoder: start()?, combiner: start()? }))
    }
}
