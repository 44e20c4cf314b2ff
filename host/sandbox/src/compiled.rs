//! From a component's bytes to code that is checked against the contract, and ready to start.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use bucketline_cache::Entry;
use bucketline_core::{Component, World};
use parking_lot::Mutex;
use wasmtime::component::InstancePre;

use crate::compiler::Compiler;
use crate::engine::{Code, engine_for};
use crate::error::{LoadError, explain};
use crate::imports::{self, HostState};
use crate::{builtin, contract, identity, limits};

/// A compiled and linked component.
pub struct Compiled {
    /// What instances are made from.
    pub linked: InstancePre<HostState>,
    /// Its world.
    pub world: World,
    sha256: String,
    code_bytes: usize,
}

/// How a [`Sandbox`](crate::Sandbox) compiles.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// A program and its arguments, which must call [`compiler_main`](crate::compiler_main). It compiles all but the
    /// built-in policies. Without one they are compiled in this process, with no bound on time or memory.
    pub compiler: Option<Vec<OsString>>,
    /// A folder for compiled code, made if it is missing. It is ignored unless it is this user's, and private.
    pub cache: Option<PathBuf>,
}

/// Compiles components, and keeps the results. No lock is held while it compiles.
pub struct Loader {
    compiler: Option<Compiler>,
    disk_cache: Option<PathBuf>,
    /// The most recently used comes first.
    recent: Mutex<VecDeque<Arc<Compiled>>>,
}

impl Loader {
    /// One that has compiled nothing yet.
    pub fn new(options: Options) -> Self {
        Self { compiler: options.compiler.map(Compiler::new), disk_cache: options.cache, recent: Mutex::default() }
    }

    /// The code of `component`, which may have come from anywhere.
    pub fn load(&self, component: &Component) -> Result<Arc<Compiled>, LoadError> {
        contract::check_header(&component.bytes)?;
        if identity::sha256(&component.bytes) != component.sha256 {
            return Err(LoadError::WrongHash);
        }
        let known = self.recent.lock().iter().find(|compiled| compiled.sha256 == component.sha256).cloned();
        let compiled = match known {
            Some(compiled) => compiled,
            None => Arc::new(link(&self.compile(component)?, &component.sha256)?),
        };
        self.remember(&compiled);
        Ok(compiled)
    }

    fn compile(&self, component: &Component) -> Result<wasmtime::component::Component, LoadError> {
        let wasm = &component.bytes;
        let engine = engine_for(wasm)?;
        let entry =
            self.disk_cache.as_ref().and_then(|at| Entry::new(at, wasm, engine.precompile_compatibility_hash()));
        if let Some(cached) = entry.as_ref().and_then(|entry| Code(entry.read()?).load(&engine).ok()) {
            return Ok(cached);
        }
        let code = match &self.compiler {
            Some(compiler) if builtin::name_of(wasm).is_none() => compiler.compile(wasm)?,
            _ => Code::compile(&engine, wasm)?,
        };
        let loaded = code.load(&engine)?;
        if let Some(entry) = entry {
            entry.write(&code.0);
        }
        Ok(loaded)
    }

    fn remember(&self, compiled: &Arc<Compiled>) {
        let mut recent = self.recent.lock();
        recent.retain(|other| other.sha256 != compiled.sha256);
        recent.push_front(Arc::clone(compiled));
        recent.truncate(limits::COMPILED_KEPT);
        let mut bytes = 0;
        recent.retain(|kept| {
            bytes += kept.code_bytes as u64;
            bytes <= limits::CODE_BYTES
        });
    }
}

fn link(component: &wasmtime::component::Component, sha256: &str) -> Result<Compiled, LoadError> {
    let world = contract::world(component)?;
    let linked = imports::link(component).map_err(|error| LoadError::Mismatch(explain(error)))?;
    let image = component.image_range();
    Ok(Compiled { linked, world, sha256: sha256.into(), code_bytes: image.end.addr() - image.start.addr() })
}
