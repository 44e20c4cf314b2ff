//! The code that wasmtime derives from the interfaces that a guest may import.

wasmtime::component::bindgen!({
    path: "../../wit/1.0.0",
    interfaces: "
        import bucketline:policy/chunks@1.0.0;
        import bucketline:policy/facts@1.0.0;
        import bucketline:policy/log@1.0.0;
        import bucketline:policy/plans@1.0.0;
        import bucketline:policy/recipes@1.0.0;
    ",
    imports: { default: trappable },
});
