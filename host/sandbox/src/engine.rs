//! wasmtime's settings, and the step from wasm to machine code and back.

use std::num::NonZeroUsize;

use wasmtime::component::Component;
use wasmtime::{Config, Engine, OptLevel};

use crate::error::{LoadError, explain};
use crate::{guest_thread, limits};

/// An engine with the settings for `wasm`.
pub fn engine_for(wasm: &[u8]) -> Result<Engine, LoadError> {
    // A planner takes far longer to compile than to run; only a codec repays optimising. A wrong guess just costs time.
    const CODEC: &[u8] = b"bucketline:policy/codec@";
    let is_codec = wasm.windows(CODEC.len()).any(|window| window == CODEC);
    let mut config = Config::new();
    config
        // Python's faulthandler and PyTorch's workers replace signal handlers, after which a trap would be fatal.
        .signals_based_traps(false)
        .consume_fuel(true)
        .max_wasm_stack(limits::STACK_BYTES)
        .wasm_backtrace_max_frames(NonZeroUsize::new(limits::BACKTRACE_FRAMES))
        // Bounds are checked in code, so the default of 4 GiB and a guard would only use up address space.
        .memory_reservation(limits::MEMORY_BYTES as u64)
        .memory_guard_size(0)
        .memory_may_move(false)
        .cranelift_nan_canonicalization(true)
        .relaxed_simd_deterministic(true)
        .cranelift_opt_level(if is_codec { OptLevel::Speed } else { OptLevel::None });
    Engine::new(&config).map_err(|error| LoadError::Host(explain(error)))
}

/// What [`Code::compile`] gave, in this process or another of this user's: never bytes from a peer or an upload.
pub struct Code(pub Vec<u8>);

impl Code {
    /// Compiles `wasm` in this process, with no bound on time or memory.
    pub fn compile(engine: &Engine, wasm: &[u8]) -> Result<Self, LoadError> {
        guest_thread::run(|| engine.precompile_component(wasm))
            .map_err(|error| LoadError::Host(format!("no thread could be started to compile it ({error})")))?
            .map(Self)
            .map_err(|error| LoadError::Invalid(explain(error)))
    }

    /// Makes it ready to link. It fails for code from another version of wasmtime, or for another processor.
    #[allow(unsafe_code)]
    pub fn load(&self, engine: &Engine) -> Result<Component, LoadError> {
        // SAFETY: these are wasmtime's own bytes. A `Code` comes from `compile`, from the compiler process that we
        // started, or from a cache file that only this user can write and whose checksum held.
        unsafe { Component::deserialize(engine, &self.0) }.map_err(|error| LoadError::Host(explain(error)))
    }
}
