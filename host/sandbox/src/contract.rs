//! Checks a component against the contract, and finds its exports.

use bucketline_core::{MAX_COMPONENT_BYTES, World};
use wasmtime::component::{Component, ComponentNamedList, Instance, Lift, Lower, Resource, TypedFunc};
use wasmtime::{Result, Store, format_err};

use crate::bindings::bucketline::policy::{chunks, facts, plans, recipes};
use crate::bindings::{PACKAGE, VERSION};
use crate::error::LoadError;
use crate::guest_log::printable;
use crate::imports::{HostState, wasi};

const IMPORTS: [&str; 5] = ["chunks", "facts", "log", "plans", "recipes"];

/// Tells apart the ways in which bytes are plainly not a component.
pub fn check_header(bytes: &[u8]) -> Result<(), LoadError> {
    match bytes {
        _ if bytes.len() > MAX_COMPONENT_BYTES => Err(LoadError::TooLarge(bytes.len())),
        // After the magic number come a version and a layer, of which 0 is a core module's.
        [0, b'a', b's', b'm', _, _, 0, 0, ..] => Err(LoadError::CoreModule),
        [0, b'a', b's', b'm', ..] => Ok(()),
        _ => Err(LoadError::NotWasm),
    }
}

/// The world of `component`. It finds the faults that the linker would, but tells their causes apart.
pub fn world(component: &Component) -> Result<World, LoadError> {
    let engine = component.engine();
    let world = component.component_type();
    let imports: Vec<&str> = world.imports(engine).map(|(name, _)| name).collect();
    let exports: Vec<&str> = world.exports(engine).map(|(name, _)| name).collect();

    let is_other_version = |name| interface(name).is_some_and(|(_, version)| major(version) != major(VERSION));
    if let Some(name) = exports.iter().chain(&imports).find(|name| is_other_version(name)) {
        return Err(LoadError::OtherVersion(printable(name)));
    }
    let is_one_of = |name, wanted: &[&str]| interface(name).is_some_and(|(found, _)| wanted.contains(&found));
    let has = |wanted| exports.iter().any(|name| is_one_of(name, &[wanted]));
    let world = match ["configuration", "planner", "reducer", "codec"].map(has) {
        [true, true, false, false] => World::Bucketing,
        [true, false, true, false] => World::Reduction,
        [true, false, true, true] => World::CustomReduction,
        _ if exports.is_empty() => return Err(LoadError::NoWorld("nothing".into())),
        _ => return Err(LoadError::NoWorld(printable(&exports.join(", ")))),
    };
    match imports.iter().find(|name| !is_one_of(name, &IMPORTS) && wasi::interface(name).is_none()) {
        Some(name) => Err(LoadError::ForbiddenImport(printable(name))),
        None => Ok(world),
    }
}

/// Splits `bucketline:policy/log@1.0.0` into `log` and `1.0.0`. Any other package gives nothing.
fn interface(name: &str) -> Option<(&str, &str)> {
    name.strip_prefix(PACKAGE)?.strip_prefix('/')?.split_once('@')
}

fn major(version: &str) -> Option<&str> {
    version.split('.').next()
}

/// An exported function that may answer with an error of its own.
type Fallible<Arguments, T> = TypedFunc<Arguments, (Result<T, String>,)>;
type Encode<'a> = (Resource<chunks::Chunk>, Resource<chunks::Encoding>, &'a [f32], &'a [f32]);
type Combine<'a> = (Resource<chunks::Chunk>, &'a [&'a [u8]]);
type WriteRecipes = (Resource<facts::Model>, Resource<recipes::Buckets>, Resource<recipes::RecipeBuilder>);
type Plan = (Resource<facts::Model>, Resource<plans::PlanBuilder>);

/// An instance's exports. They are typed here, as generated bindings would copy each rank's part before passing it.
#[derive(Clone, Copy)]
pub struct Exports(pub Instance);

impl Exports {
    /// Fails unless each function of `world` is there, with the right type.
    pub fn check(self, store: &mut Store<HostState>, world: World) -> Result<()> {
        self.schema(store)?;
        self.configure(store)?;
        match world {
            World::Bucketing => self.plan(store).map(drop),
            World::Reduction => self.write_recipes(store).map(drop),
            World::CustomReduction => {
                self.write_recipes(store).and(self.encode(store)).and(self.combine(store)).map(drop)
            }
        }
    }

    pub fn schema(self, store: &mut Store<HostState>) -> Result<TypedFunc<(), (String,)>> {
        self.find(store, "configuration", "schema")
    }

    pub fn configure<'a>(self, store: &mut Store<HostState>) -> Result<Fallible<(&'a str,), ()>> {
        self.find(store, "configuration", "configure")
    }

    pub fn plan(self, store: &mut Store<HostState>) -> Result<Fallible<Plan, ()>> {
        self.find(store, "planner", "plan")
    }

    pub fn write_recipes(self, store: &mut Store<HostState>) -> Result<Fallible<WriteRecipes, ()>> {
        self.find(store, "reducer", "write-recipes")
    }

    pub fn encode<'a>(self, store: &mut Store<HostState>) -> Result<Fallible<Encode<'a>, Vec<u8>>> {
        self.find(store, "codec", "encode")
    }

    pub fn combine<'a>(self, store: &mut Store<HostState>) -> Result<Fallible<Combine<'a>, Vec<f32>>> {
        self.find(store, "codec", "combine")
    }

    fn find<Arguments: ComponentNamedList + Lower, Answer: ComponentNamedList + Lift>(
        self,
        store: &mut Store<HostState>,
        interface: &str,
        function: &str,
    ) -> Result<TypedFunc<Arguments, Answer>> {
        let index = (self.0.get_export_index(&mut *store, None, &format!("{PACKAGE}/{interface}@{VERSION}")))
            .and_then(|interface| self.0.get_export_index(&mut *store, Some(&interface), function))
            .ok_or_else(|| format_err!("`{interface}` lacks the function `{function}`"))?;
        self.0.get_typed_func(store, index).map_err(|error| format_err!("`{function}` has another type: {error:#}"))
    }
}
