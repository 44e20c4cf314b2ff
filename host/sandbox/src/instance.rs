//! A running component, and calls into it.

use std::mem;

use bucketline_reducer::{ModelFacts, PolicyError};
use wasmtime::component::Resource;
use wasmtime::{Store, Trap};

use crate::bindings::Bucketing;
use crate::compile::Compiled;
use crate::guest_log::printable;
use crate::imports::{Call, HostState};
use crate::{guest_thread, limits};

/// An instance of a bucketing policy. After a [`PolicyError::Fault`] it is of no more use.
pub struct Instance {
    sandbox: Sandbox,
    exports: Bucketing,
}

impl Instance {
    /// Starts an instance, and gives it its config. `name` marks its lines in the log.
    pub fn start(name: &str, compiled: &Compiled, config: &str) -> Result<Self, PolicyError> {
        let mut sandbox = Sandbox::new(name, compiled);
        let exports = sandbox.enter(|store| compiled.instantiate(store))?;
        let configuration = exports.bucketline_policy_configuration();
        sandbox.enter(|store| configuration.call_configure(store, config))?.map_err(refusal)?;
        Ok(Self { sandbox, exports })
    }

    /// The text of the config's schema.
    pub fn schema(&mut self) -> Result<String, PolicyError> {
        self.sandbox.enter(|store| self.exports.bucketline_policy_configuration().call_schema(store))
    }

    /// The buckets that the guest gives `model`, bounded in size but not validated.
    pub fn plan(&mut self, model: &ModelFacts) -> Result<Vec<Vec<usize>>, PolicyError> {
        let planner = self.exports.bucketline_policy_planner();
        let answer = self.sandbox.enter(|store| {
            store.data_mut().call = Call::planning(model);
            let answer = planner.call_plan(&mut *store, Resource::new_borrow(0), Resource::new_borrow(0))?;
            Ok(answer.map(|()| mem::take(&mut store.data_mut().call.buckets)))
        });
        answer?.map_err(refusal)
    }
}

/// A store that can only be entered under the limits.
struct Sandbox {
    name: String,
    store: Store<HostState>,
}

impl Sandbox {
    fn new(name: &str, compiled: &Compiled) -> Self {
        let mut store = Store::new(compiled.engine(), HostState::default());
        store.limiter(|state| &mut state.footprint);
        store.set_hostcall_fuel(limits::TRANSFER_BYTES);
        Self { name: name.into(), store }
    }

    /// Makes one call to the guest, with a full allowance, and forwards what it logged.
    fn enter<T: Send>(
        &mut self,
        call: impl FnOnce(&mut Store<HostState>) -> wasmtime::Result<T> + Send,
    ) -> Result<T, PolicyError> {
        let store = &mut self.store;
        let outcome = guest_thread::run(|| store.set_fuel(limits::FUEL).and_then(|()| call(store)))
            .map_err(|error| PolicyError::Fault(format!("no thread could be started for it: {error}")))?;
        let Call { log, last_error, .. } = mem::take(&mut self.store.data_mut().call);
        log.forward(&self.name);
        outcome.map_err(|error| fault(&error, last_error))
    }
}

fn refusal(reason: String) -> PolicyError {
    PolicyError::Refused(printable(&reason))
}

fn fault(error: &wasmtime::Error, last_error: Option<String>) -> PolicyError {
    let cause = match error.downcast_ref::<Trap>() {
        Some(Trap::OutOfFuel) => format!("it used up its {} units of fuel; look for an endless loop", limits::FUEL),
        Some(Trap::StackOverflow) => {
            format!("it overflowed its stack of {} MiB; look for endless recursion", limits::STACK_BYTES >> 20)
        }
        _ => printable(&error.root_cause().to_string()),
    };
    PolicyError::Fault(match last_error {
        Some(message) => format!("{cause} (its last error: {message})"),
        None => cause,
    })
}
