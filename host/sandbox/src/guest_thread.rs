//! The thread on which components are compiled, started and asked for plans.

use std::{io, panic, thread};

use bucketline_kernels::with_standard_floats;

use crate::limits;

/// The guest's share, and room for the host's calls below and above it.
const STACK_BYTES: usize = limits::STACK_BYTES + (7 << 20);

/// Runs `work` on a new thread, and waits for it.
///
/// The caller's own stack may be too small for a guest, which would abort the process, and its floating-point mode
/// may be anything. The thread ends with the call, so a fork finds none missing.
pub fn run<T: Send>(work: impl FnOnce() -> T + Send) -> io::Result<T> {
    thread::scope(|scope| {
        let builder = thread::Builder::new().name("bucketline-wasm".into()).stack_size(STACK_BYTES);
        let worker = builder.spawn_scoped(scope, || with_standard_floats(work))?;
        Ok(worker.join().unwrap_or_else(|payload| panic::resume_unwind(payload)))
    })
}
