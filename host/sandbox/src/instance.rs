//! Running components, and calls into them.

use std::fmt::Write;
use std::mem;
use std::sync::Arc;

use bucketline_core::{LogLine, PolicyError, World};
use bucketline_kernels::with_standard_floats;
use serde_json::{Map, Value};
use wasmtime::{Store, Trap, WasmBacktrace};

use crate::compiled::Compiled;
use crate::contract::Exports;
use crate::error::{LoadError, explain};
use crate::guest_log::{GuestLog, printable};
use crate::imports::HostState;
use crate::{guest_thread, limits};

/// What a call to a guest gives: a trap, the guest's own error, or a value.
type Outcome<T> = wasmtime::Result<Result<T, String>>;

/// A configured policy. It keeps its state from call to call; after a fault, the next call starts a new instance.
pub struct Runner {
    compiled: Arc<Compiled>,
    config: String,
    log: GuestLog,
    instance: Option<(Store<HostState>, Exports)>,
}

impl Runner {
    /// Starts an instance, and gives it `config`.
    pub fn start(compiled: Arc<Compiled>, config: String) -> Result<Self, LoadError> {
        let mut runner = Self { compiled, config, log: GuestLog::default(), instance: None };
        runner.instance = Some(runner.configured()?);
        Ok(runner)
    }

    /// The policy's world.
    pub fn world(&self) -> World {
        self.compiled.world
    }

    /// The lines that its instances have written since the last call.
    pub fn take_log(&mut self) -> Vec<LogLine> {
        self.log.take()
    }

    /// Makes one call to the guest on this thread.
    pub fn call<T>(
        &mut self,
        fuel: u64,
        call: impl FnOnce(&mut Store<HostState>, Exports) -> Outcome<T>,
    ) -> Result<T, PolicyError> {
        let (mut store, exports) = match self.instance.take() {
            Some(instance) => instance,
            None => self.configured().map_err(|error| PolicyError::Fault(format!("its new instance {error}")))?,
        };
        let answer = enter(&mut store, &mut self.log, fuel, |store| call(store, exports))?;
        self.instance = Some((store, exports));
        answer.map_err(|reason| PolicyError::Refused(printable(&reason)))
    }

    /// Makes one of the rare calls, which may come from any thread.
    pub fn call_on_new_thread<T: Send>(
        &mut self,
        call: impl FnOnce(&mut Store<HostState>, Exports) -> Outcome<T> + Send,
    ) -> Result<T, PolicyError> {
        guest_thread::run(|| self.call(limits::FUEL, call))
            .map_err(|error| PolicyError::Fault(format!("no thread could be started for it: {error}")))?
    }

    fn configured(&mut self) -> Result<(Store<HostState>, Exports), LoadError> {
        with_new_instance(&self.compiled, &mut self.log, |mut store, exports, log| {
            let configure = |store: &mut _| exports.configure(store)?.call(store, (&self.config,));
            let (answer,) = enter(&mut store, log, limits::FUEL, configure)?;
            answer.map_err(|reason| LoadError::Config(printable(&reason)))?;
            Ok((store, exports))
        })
    }
}

/// The JSON Schema by which a policy describes its config.
pub fn config_schema(compiled: &Compiled) -> Result<Value, LoadError> {
    let (text,) = with_new_instance(compiled, &mut GuestLog::default(), |mut store, exports, log| {
        Ok(enter(&mut store, log, limits::FUEL, |store| exports.schema(store)?.call(store, ()))?)
    })?;
    if text.len() > limits::SCHEMA_BYTES {
        return Err(LoadError::Schema(format!("it is over the limit of {} KiB", limits::SCHEMA_BYTES >> 10)));
    }
    let schema: Map<String, Value> =
        serde_json::from_str(&text).map_err(|error| LoadError::Schema(printable(&error.to_string())))?;
    Ok(schema.into())
}

fn with_new_instance<T: Send>(
    compiled: &Compiled,
    log: &mut GuestLog,
    work: impl FnOnce(Store<HostState>, Exports, &mut GuestLog) -> Result<T, LoadError> + Send,
) -> Result<T, LoadError> {
    let outcome = guest_thread::run(|| {
        let mut store = Store::new(compiled.linked.engine(), HostState::default());
        store.limiter(|state| &mut state.footprint);
        store.set_hostcall_fuel(limits::TRANSFER_BYTES);
        let exports = Exports(enter(&mut store, log, limits::FUEL, |store| compiled.linked.instantiate(store))?);
        exports.check(&mut store, compiled.world).map_err(|error| LoadError::Mismatch(explain(error)))?;
        work(store, exports, log)
    });
    outcome.map_err(|error| LoadError::Host(format!("no thread could be started for it ({error})")))?
}

/// The one way into a guest: with a full allowance, and whatever the thread's stack and floating-point mode.
fn enter<T>(
    store: &mut Store<HostState>,
    log: &mut GuestLog,
    fuel: u64,
    call: impl FnOnce(&mut Store<HostState>) -> wasmtime::Result<T>,
) -> Result<T, PolicyError> {
    mem::swap(log, &mut store.data_mut().log);
    let run = || with_standard_floats(|| store.set_fuel(fuel).and_then(|()| call(store)));
    // A guest that ran past the end of the thread's own stack would kill the process.
    let outcome = stacker::maybe_grow(2 * limits::STACK_BYTES, 4 * limits::STACK_BYTES, run);
    mem::swap(log, &mut store.data_mut().log);
    mem::take(&mut store.data_mut().call);
    let last_error = log.end_call();
    outcome.map_err(|error| fault(&error, fuel, last_error))
}

fn fault(error: &wasmtime::Error, fuel: u64, last_error: Option<String>) -> PolicyError {
    let mut text = match error.downcast_ref::<Trap>() {
        Some(Trap::OutOfFuel) => format!("it used up its {fuel} units of fuel; look for an endless loop"),
        Some(Trap::StackOverflow) => {
            format!("it overflowed its stack of {} KiB; look for endless recursion", limits::STACK_BYTES >> 10)
        }
        _ => printable(&error.root_cause().to_string()),
    };
    if let Some(message) = last_error {
        _ = write!(text, " (its last error: {message})");
    }
    for frame in error.downcast_ref::<WasmBacktrace>().map_or(&[][..], WasmBacktrace::frames) {
        let name = match frame.func_name() {
            Some(name) => printable(&format!("{:#}", rustc_demangle::demangle(&printable(name)))),
            None => format!("function {}", frame.func_index()),
        };
        _ = write!(text, "\n    at {name}");
    }
    PolicyError::Fault(text)
}
