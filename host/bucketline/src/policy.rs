//! The process's library of policies, and the policies that a trainer names.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use bucketline_core::{Component, Library, MAX_COMPONENT_BYTES};
use bucketline_runtime::Selected;
use bucketline_sandbox::{Options, Sandbox, component};

static COMPILER: OnceLock<Vec<OsString>> = OnceLock::new();

/// Names the command of a child process that calls `compiler_main`. It counts only before the library's first use.
pub fn set_compiler(command: Vec<OsString>) {
    COMPILER.get_or_init(|| command);
}

/// The built-in policies and those uploaded to this process.
pub fn library() -> Arc<Sandbox> {
    static LIBRARY: OnceLock<Arc<Sandbox>> = OnceLock::new();
    let start =
        || Arc::new(Sandbox::new(Options { compiler: COMPILER.get().cloned(), cache: bucketline_cache::folder() }));
    Arc::clone(LIBRARY.get_or_init(start))
}

/// The library's policy of that name, or else the component at that path. `config` is JSON.
pub fn select(source: &Path, config: &str) -> Result<Selected, String> {
    let not_json = |error| format!("the config of the policy {source:?} is not JSON: {error}");
    Ok(Selected::new(find(source)?, &serde_json::from_str(config).map_err(not_json)?))
}

fn find(source: &Path) -> Result<Component, String> {
    let from_library = library().find(&source.to_string_lossy(), None);
    let is_a_path = source.is_file() || source.extension().is_some() || source.components().count() > 1;
    if from_library.is_ok() || !is_a_path {
        return from_library.map_err(|refusal| refusal.to_string());
    }
    let mut bytes = Vec::new();
    // One byte over the limit is enough for the sandbox to refuse it.
    let read = File::open(source).and_then(|file| file.take(MAX_COMPONENT_BYTES as u64 + 1).read_to_end(&mut bytes));
    read.map_err(|error| format!("cannot read the policy {source:?}: {error}"))?;
    Ok(component(&source.file_stem().unwrap_or_default().to_string_lossy(), bytes))
}
