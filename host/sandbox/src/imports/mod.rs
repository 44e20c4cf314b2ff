//! The host's side of the interfaces that a guest imports.

mod chunks;
mod facts;
mod log;
mod plans;
mod recipes;
pub mod wasi;

use wasmtime::Result;
use wasmtime::component::{Component, HasSelf, InstancePre, Linker};

pub use self::chunks::ChunkFacts;
pub use self::facts::Facts;
pub use self::recipes::Recipes;
use crate::bindings::bucketline::policy;
use crate::guest_log::GuestLog;
use crate::limits::{Footprint, HostCalls};

/// What the host keeps for an instance.
#[derive(Default)]
pub struct HostState {
    /// What its memories and tables hold.
    pub footprint: Footprint,
    /// On loan during a call, as the log outlasts an instance that faults.
    pub log: GuestLog,
    /// Replaced for each call.
    pub call: Call,
    wasi: wasi::State,
}

/// What the guest reads and writes during one call. It can reach only the parts whose resources it is lent.
#[derive(Default)]
pub struct Call {
    /// Behind `model`.
    pub facts: Facts,
    /// Behind `plan-builder`.
    pub plan: plans::Plan,
    /// Behind `buckets` and `recipe-builder`.
    pub recipes: Recipes,
    /// Behind `chunk` and `encoding`.
    pub chunk: ChunkFacts,
    /// The calls so far to all of them.
    pub host_calls: HostCalls,
}

impl Call {
    fn number(&mut self, number: usize) -> Result<u32> {
        self.host_calls.count(0)?;
        Ok(number.try_into()?)
    }
}

/// Gives `component` its imports.
pub fn link(component: &Component) -> Result<InstancePre<HostState>> {
    let mut linker = Linker::<HostState>::new(component.engine());
    policy::chunks::add_to_linker::<_, HasSelf<Call>>(&mut linker, |state| &mut state.call)?;
    policy::facts::add_to_linker::<_, HasSelf<Call>>(&mut linker, |state| &mut state.call)?;
    policy::plans::add_to_linker::<_, HasSelf<Call>>(&mut linker, |state| &mut state.call)?;
    policy::recipes::add_to_linker::<_, HasSelf<Call>>(&mut linker, |state| &mut state.call)?;
    policy::log::add_to_linker::<_, HasSelf<HostState>>(&mut linker, |state| state)?;
    wasi::add_to_linker(&mut linker, component)?;
    linker.instantiate_pre(component)
}
