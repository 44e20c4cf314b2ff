//! Finds the policy that a user names.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use bucketline_reducer::Bucketing;
use bucketline_sandbox::{BucketingPolicy, MAX_COMPONENT_BYTES, builtin, builtin_names};
use serde_json::Value;

/// Loads a built-in policy by its name, or else a component by its path. `config` is JSON.
pub fn load_bucketing(source: &Path, config: &str) -> Result<Box<dyn Bucketing>, String> {
    let load = || {
        let config: Value = serde_json::from_str(config).map_err(|error| format!("its config is not JSON: {error}"))?;
        let name = source.file_stem().unwrap_or_default().to_string_lossy();
        let loaded = match source.to_str().and_then(builtin) {
            Some(component) => BucketingPolicy::load(&name, component, &config),
            None => BucketingPolicy::load(&name, &read(source)?, &config),
        };
        loaded.map_err(|error| error.to_string())
    };
    match load() {
        Ok(policy) => Ok(Box::new(policy)),
        Err(cause) => Err(format!("cannot use the bucketing policy {source:?}: {cause}")),
    }
}

/// Refuses any reduction policy but the lossless mean.
pub fn require_mean(name: &str) -> Result<(), String> {
    if name == "mean" {
        Ok(())
    } else {
        Err(format!("there is no reduction policy {name:?}; the only one is \"mean\""))
    }
}

fn read(path: &Path) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    // One byte over the limit is enough for the sandbox to refuse it.
    match File::open(path).and_then(|file| file.take(MAX_COMPONENT_BYTES as u64 + 1).read_to_end(&mut bytes)) {
        Ok(_) => Ok(bytes),
        Err(_) if path.extension().is_none() && path.components().count() <= 1 => {
            Err(unknown_name(&path.to_string_lossy()))
        }
        Err(error) => Err(format!("rank 0 cannot read that file: {error}")),
    }
}

fn unknown_name(name: &str) -> String {
    let nearest = builtin_names().min_by_key(|known| strsim::levenshtein(name, known)).unwrap_or_default();
    let all = builtin_names().collect::<Vec<_>>().join(", ");
    format!("there is none of that name. Did you mean {nearest:?}? Give one of {all}, or the path of a .wasm file")
}
