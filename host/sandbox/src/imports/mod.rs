//! The host's side of the interfaces that a guest imports.

mod chunks;
mod facts;
mod log;
mod plans;
mod recipes;
mod state;
pub mod wasi;

use wasmtime::Result;
use wasmtime::component::{Component, HasSelf, InstancePre, Linker};

pub use self::state::{Call, ChunkFacts, Facts, HostState, Recipes};
use crate::bindings::bucketline::policy;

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
