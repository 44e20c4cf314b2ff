//! The code that wasmtime derives from the interfaces that a guest may import.

/// The WIT package, as it starts an interface's name.
pub const PACKAGE: &str = "bucketline:policy";

/// The version of the package that the bindings were made from.
pub const VERSION: &str = "1.1.0";

wasmtime::component::bindgen!({
    path: "../../wit/1.1.0",
    interfaces: "
        import bucketline:policy/chunks@1.1.0;
        import bucketline:policy/facts@1.1.0;
        import bucketline:policy/log@1.1.0;
        import bucketline:policy/plans@1.1.0;
        import bucketline:policy/recipes@1.1.0;
    ",
    imports: { default: trappable },
});
