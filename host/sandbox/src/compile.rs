//! From bytes to a component that is checked against the contract, and ready to start.

use std::sync::OnceLock;

use wasmtime::component::{Component, HasSelf, Linker};
use wasmtime::{Config, Engine, OptLevel};

use crate::bindings::{Bucketing, BucketingPre, EXPORTS, IMPORTS, PACKAGE, VERSION};
use crate::builtin::BUILTINS;
use crate::guest_log::printable;
use crate::imports::{Call, HostState};
use crate::{LoadError, guest_thread, limits};

/// A compiled and linked component. Clones share the code.
pub type Compiled = BucketingPre<HostState>;

/// Compiles `bytes`; a built-in policy only once a process.
pub fn compile(bytes: &[u8]) -> Result<Compiled, LoadError> {
    static CACHE: [OnceLock<Compiled>; BUILTINS.len()] = [const { OnceLock::new() }; BUILTINS.len()];

    let slot = BUILTINS.iter().zip(&CACHE).find_map(|(&(_, builtin), slot)| (builtin == bytes).then_some(slot));
    if let Some(compiled) = slot.and_then(OnceLock::get) {
        return Ok(compiled.clone());
    }
    check_header(bytes)?;
    let compiled = guest_thread::run(|| link(bytes)).map_err(|error| LoadError::Unavailable(error.to_string()))??;
    // Filled only now, so that no lock is held during a compilation that a fork could interrupt.
    Ok(match slot {
        Some(slot) => slot.get_or_init(|| compiled).clone(),
        None => compiled,
    })
}

fn check_header(bytes: &[u8]) -> Result<(), LoadError> {
    match bytes {
        _ if bytes.len() > limits::MAX_COMPONENT_BYTES => Err(LoadError::TooLarge { bytes: bytes.len() }),
        // After the magic number come a version and a layer, of which 0 is a core module's.
        [0, b'a', b's', b'm', _, _, 0, 0, ..] => Err(LoadError::CoreModule),
        [0, b'a', b's', b'm', ..] => Ok(()),
        _ => Err(LoadError::NotWasm),
    }
}

fn link(bytes: &[u8]) -> Result<Compiled, LoadError> {
    let describe = |error: wasmtime::Error| printable(&format!("{error:#}"));
    let engine = Engine::new(&engine_config()).map_err(|error| LoadError::Unavailable(describe(error)))?;
    let component = Component::from_binary(&engine, bytes).map_err(|error| LoadError::Invalid(describe(error)))?;
    check_world(&component)?;
    let mut linker = Linker::new(&engine);
    Bucketing::add_to_linker::<_, HasSelf<Call>>(&mut linker, |state: &mut HostState| &mut state.call)
        .and_then(|()| linker.instantiate_pre(&component))
        .and_then(BucketingPre::new)
        .map_err(|error| LoadError::Mismatch(describe(error)))
}

fn engine_config() -> Config {
    let mut config = Config::new();
    config
        // Python's faulthandler and PyTorch's workers replace signal handlers, after which a trap would be fatal.
        .signals_based_traps(false)
        .consume_fuel(true)
        .max_wasm_stack(limits::STACK_BYTES)
        // Bounds are checked in code, so the default of 4 GiB and a guard would only use up address space.
        .memory_reservation(limits::MEMORY_BYTES as u64)
        .memory_guard_size(0)
        .cranelift_nan_canonicalization(true)
        .relaxed_simd_deterministic(true)
        // A planner takes far longer to compile than to run, and its own compiler has optimised it already.
        .cranelift_opt_level(OptLevel::None);
    config
}

/// Finds what the linker would, but tells the causes apart.
fn check_world(component: &Component) -> Result<(), LoadError> {
    let engine = component.engine();
    let world = component.component_type();
    let imports: Vec<&str> = world.imports(engine).map(|(name, _)| name).collect();
    let exports: Vec<&str> = world.exports(engine).map(|(name, _)| name).collect();

    let is_other_version = |name| interface(name).is_some_and(|(_, version)| major(version) != major(VERSION));
    if let Some(name) = exports.iter().chain(&imports).find(|name| is_other_version(name)) {
        return Err(LoadError::OtherVersion { interface: printable(name) });
    }
    let is_one_of = |name, wanted: &[&str]| interface(name).is_some_and(|(found, _)| wanted.contains(&found));
    if let Some(missing) = EXPORTS.into_iter().find(|wanted| !exports.iter().any(|name| is_one_of(name, &[wanted]))) {
        return Err(LoadError::OtherWorld { missing });
    }
    match imports.iter().find(|name| !is_one_of(name, &IMPORTS)) {
        Some(name) => Err(LoadError::ForbiddenImport { import: printable(name) }),
        None => Ok(()),
    }
}

/// Splits `bucketline:policy/log@1.0.0` into `log` and `1.0.0`. Any other package gives nothing.
fn interface(name: &str) -> Option<(&str, &str)> {
    name.strip_prefix(PACKAGE)?.strip_prefix('/')?.split_once('@')
}

fn major(version: &str) -> Option<&str> {
    version.split('.').next()
}
