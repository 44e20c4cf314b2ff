//! The code that wasmtime derives from the contract.

wasmtime::component::bindgen!({
    path: "../../wit/1.0.0",
    world: "bucketing",
    imports: { default: trappable },
});

/// The WIT package, as it starts an interface's name.
pub const PACKAGE: &str = "bucketline:policy";

/// The version of the package that the bindings were made from.
pub const VERSION: &str = "1.0.0";

/// The interfaces that the `bucketing` world imports.
pub const IMPORTS: [&str; 3] = ["facts", "log", "plans"];

/// The interfaces that it exports.
pub const EXPORTS: [&str; 2] = ["configuration", "planner"];
