//! Runs policy components under wasmtime, within limits.
