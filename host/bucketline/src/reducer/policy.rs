//! A policy as a trainer names it.

use std::path::PathBuf;

use bucketline_runtime::Selected;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::policy::select;

pub const DEFAULT_BUCKETING: &str = "auto";
pub const DEFAULT_REDUCTION: &str = "mean";

/// A bucketing or reduction policy with its config. Only rank 0's counts, and only rank 0 reads a file.
///
/// ```
/// let built_in = bucketline::Policy::new("size-cap").with("cap_mb", 5);
/// let from_a_file = bucketline::Policy::new("policies/mine.wasm");
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Policy {
    source: PathBuf,
    /// Or what was wrong with the first bad entry.
    config: Result<Map<String, Value>, String>,
}

impl Policy {
    /// The built-in or uploaded policy of that name, or else the WebAssembly component at that path. It is checked when
    /// a [`Reducer`](crate::Reducer) is given it. See [`isolate_compiler`](crate::isolate_compiler) for how a file is
    /// compiled.
    pub fn new(name_or_path: impl Into<PathBuf>) -> Self {
        Self { source: name_or_path.into(), config: Ok(Map::new()) }
    }

    pub(crate) fn with_config(name_or_path: impl Into<PathBuf>, config: Map<String, Value>) -> Self {
        Self { source: name_or_path.into(), config: Ok(config) }
    }

    /// Sets `key` in its config to the JSON form of `value`.
    pub fn with(self, key: &str, value: impl Serialize) -> Self {
        let config = self.config.and_then(|mut config| {
            match serde_json::to_value(value).map_err(|error| format!("{key} has no JSON form: {error}"))? {
                // NaN and infinity become null, which a policy could take to mean its default.
                Value::Null => return Err(format!("{key} is null or not finite; leave it out to get the default")),
                value => config.insert(key.into(), value),
            };
            Ok(config)
        });
        Self { config, ..self }
    }

    pub(super) fn select(&self) -> Result<Selected, String> {
        let config = self.config.clone().map_err(|fault| format!("in the config of {:?}, {fault}", self.source))?;
        select(&self.source, &Value::Object(config).to_string())
    }
}
