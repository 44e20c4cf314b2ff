//! As much of WASI 0.2 as a standard library needs to start, hash and print, and nothing that differs between ranks.
//!
//! The clocks stand at zero, the random numbers are the same in every instance, stdin is closed, and there are no
//! arguments, variables or folders. Any other function of these interfaces traps.

use wasmtime::component::types::ComponentItem;
use wasmtime::component::{
    Component, ComponentNamedList, ComponentType, Lift, Linker, LinkerInstance, Lower, Resource, ResourceType,
};
use wasmtime::{Result, bail, ensure};

use super::state::{HostState, WasiState};
use crate::guest_log::Stream;
use crate::limits::{TRANSFER_BYTES, WASI_HANDLES};

/// With no folder to start from, `filesystem` reaches nothing; standard libraries import it all the same.
const PACKAGES: [&str; 5] = ["cli", "clocks", "filesystem", "io", "random"];

/// The type of every WASI resource. Only stdout and stderr differ from the rest, by their numbers.
struct Object;
type Handle = Resource<Object>;
const STDOUT: u32 = 0;
const STDERR: u32 = 1;
const INERT: u32 = 2;

#[derive(ComponentType, Lower)]
#[component(variant)]
enum StreamError {
    #[component(name = "last-operation-failed")]
    #[expect(dead_code, reason = "the type must match WASI's")]
    LastOperationFailed(Handle),
    #[component(name = "closed")]
    Closed,
}

#[derive(ComponentType, Lower)]
#[component(record)]
struct Datetime {
    seconds: u64,
    nanoseconds: u32,
}

impl WasiState {
    fn open(&mut self, object: u32) -> Result<Handle> {
        ensure!(
            self.handles < WASI_HANDLES,
            "it holds {WASI_HANDLES} streams and pollables; drop those it is done with"
        );
        self.handles += 1;
        Ok(Resource::new_own(object))
    }

    /// SplitMix64.
    fn random(&mut self) -> u64 {
        self.random = self.random.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let bits = (self.random ^ (self.random >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^ (bits >> 31)
    }
}

/// Gives `io/streams` for `wasi:io/streams@0.2.6`, and nothing for an import that is not provided.
pub fn interface(import: &str) -> Option<&str> {
    let (interface, version) = import.strip_prefix("wasi:")?.split_once('@')?;
    (version.starts_with("0.2.") && PACKAGES.contains(&interface.split_once('/')?.0)).then_some(interface)
}

/// Defines all that `component` imports from the provided interfaces, at the versions that it names.
pub fn add_to_linker(linker: &mut Linker<HostState>, component: &Component) -> Result<()> {
    let engine = component.engine();
    for (import, item) in component.component_type().imports(engine) {
        let (Some(interface), ComponentItem::ComponentInstance(items)) = (interface(import), item.ty) else { continue };
        let mut instance = linker.instance(import)?;
        for (name, item) in items.exports(engine) {
            match item.ty {
                ComponentItem::Resource(_) => {
                    instance.resource(name, ResourceType::host::<Object>(), |mut store, _| {
                        let wasi = &mut store.data_mut().wasi;
                        wasi.handles = wasi.handles.saturating_sub(1);
                        Ok(())
                    })?
                }
                ComponentItem::ComponentFunc(_) => Function { instance: &mut instance, name }.define(interface)?,
                _ => {}
            }
        }
    }
    Ok(())
}

/// A function that is yet to be defined.
struct Function<'a, 'linker> {
    instance: &'a mut LinkerInstance<'linker, HostState>,
    name: &'a str,
}

impl Function<'_, '_> {
    fn define(self, interface: &str) -> Result<()> {
        const DONE: Result<(), StreamError> = Ok(());
        match (interface, self.name.trim_start_matches("[method]")) {
            ("cli/environment", "get-environment") => self.is(|_, ()| Ok((Vec::<(String, String)>::new(),))),
            ("cli/environment", "get-arguments") => self.is(|_, ()| Ok((Vec::<String>::new(),))),
            ("cli/environment", "initial-cwd") => self.is(|_, ()| Ok((None::<String>,))),
            ("cli/stdin", "get-stdin") => self.is(|state, ()| Ok((state.wasi.open(INERT)?,))),
            ("cli/stdout", "get-stdout") => self.is(|state, ()| Ok((state.wasi.open(STDOUT)?,))),
            ("cli/stderr", "get-stderr") => self.is(|state, ()| Ok((state.wasi.open(STDERR)?,))),
            (_, "get-terminal-stdin" | "get-terminal-stdout" | "get-terminal-stderr") => {
                self.is(|_, ()| Ok((None::<Handle>,)))
            }
            ("clocks/monotonic-clock", "now") => self.is(|_, ()| Ok((0_u64,))),
            ("clocks/monotonic-clock", "resolution") => self.is(|_, ()| Ok((1_u64,))),
            ("clocks/wall-clock", "now") => self.is(|_, ()| Ok((Datetime { seconds: 0, nanoseconds: 0 },))),
            ("clocks/wall-clock", "resolution") => self.is(|_, ()| Ok((Datetime { seconds: 0, nanoseconds: 1 },))),
            ("filesystem/preopens", "get-directories") => self.is(|_, ()| Ok((Vec::<(Handle, String)>::new(),))),
            ("io/poll", "poll") => self.is(|state, (pollables,): (Vec<Handle>,)| {
                state.call.host_calls.count(64 * pollables.len())?;
                Ok(((0..pollables.len() as u32).collect::<Vec<_>>(),))
            }),
            ("io/poll", "pollable.ready") => self.is(|_, _: (Handle,)| Ok((true,))),
            ("io/poll", "pollable.block") => self.is(|_, _: (Handle,)| Ok(())),
            ("io/streams", "input-stream.subscribe" | "output-stream.subscribe") => {
                self.is(|state, _: (Handle,)| Ok((state.wasi.open(INERT)?,)))
            }
            ("io/streams", "input-stream.read" | "input-stream.blocking-read") => {
                self.is(|_, _: (Handle, u64)| Ok((Err::<Vec<u8>, _>(StreamError::Closed),)))
            }
            ("io/streams", "output-stream.check-write") => self.is(|_, _: (Handle,)| Ok((DONE.map(|()| 4096_u64),))),
            ("io/streams", "output-stream.flush" | "output-stream.blocking-flush") => {
                self.is(|_, _: (Handle,)| Ok((DONE,)))
            }
            ("io/streams", "output-stream.write" | "output-stream.blocking-write-and-flush") => {
                self.is(|state, (stream, bytes): (Handle, Vec<u8>)| print(state, &stream, &bytes).map(|()| (DONE,)))
            }
            ("random/insecure-seed", "insecure-seed") => {
                self.is(|state, ()| Ok(((state.wasi.random(), state.wasi.random()),)))
            }
            (_, "get-random-u64" | "get-insecure-random-u64") => self.is(|state, ()| Ok((state.wasi.random(),))),
            (_, "get-random-bytes" | "get-insecure-random-bytes") => {
                self.is(|state, (length,): (u64,)| Ok((random_bytes(state, length)?,)))
            }
            (_, name) => {
                let cause =
                    format!("it called `{name}` of wasi:{interface}, but a policy cannot wait, exit or use files");
                self.instance.func_new(self.name, move |_, _, _, _| bail!("{cause}"))
            }
        }
    }

    fn is<Arguments: ComponentNamedList + Lift + 'static, Answer: ComponentNamedList + Lower + 'static>(
        self,
        body: fn(&mut HostState, Arguments) -> Result<Answer>,
    ) -> Result<()> {
        self.instance.func_wrap(self.name, move |mut store, arguments| {
            store.data_mut().call.host_calls.count(0)?;
            body(store.data_mut(), arguments)
        })
    }
}

fn print(state: &mut HostState, stream: &Handle, bytes: &[u8]) -> Result<()> {
    // Splitting and cleaning lines costs far more than copying them.
    state.call.host_calls.count(8 * bytes.len())?;
    state.log.print(if stream.rep() == STDOUT { Stream::Stdout } else { Stream::Stderr }, bytes);
    Ok(())
}

fn random_bytes(state: &mut HostState, length: u64) -> Result<Vec<u8>> {
    ensure!(length <= TRANSFER_BYTES as u64, "it asked for over {} MiB of random bytes at once", TRANSFER_BYTES >> 20);
    state.call.host_calls.count(length as usize)?;
    Ok(std::iter::repeat_with(|| state.wasi.random().to_le_bytes()).flatten().take(length as usize).collect())
}
