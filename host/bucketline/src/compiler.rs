//! Lets a Rust trainer's own program be the child process that compiles policies.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, iter, process};

use bucketline_core::{Bucketing, Codec, Component, Library, PolicyInfo, Reducing, Refusal};
use bucketline_sandbox::{compiler_main, is_compiler};
use serde_json::Value;

use crate::Error;
use crate::policy::{library, set_compiler};

/// Unlike the program's path, this still names the running program after a rebuild has replaced the file.
const OWN_PROGRAM: &str = "/proc/self/exe";

static JOB_STARTED: AtomicBool = AtomicBool::new(false);
static ISOLATED: AtomicBool = AtomicBool::new(false);

/// Has policies compiled in a child process, with limits on time and memory. Call it first in `main`, on every rank.
///
/// The child is this program, started again with the same arguments. There, this call compiles and exits, so whatever
/// comes before it runs again. It fails if this process has begun to form a [`Group`](crate::Group).
///
/// Without this call, a [`Policy`](crate::Policy) from a file is compiled in the trainer's process with no such limits,
/// and the dashboard refuses uploads. A policy *runs* in the sandbox either way.
pub fn isolate_compiler() -> Result<(), Error> {
    if is_compiler() {
        process::exit(compiler_main());
    }
    if JOB_STARTED.load(Ordering::Relaxed) {
        return Err(Error::Invalid(
            "isolate_compiler must come before any group is formed, or the compiler would join the job; call it first \
             in main"
                .into(),
        ));
    }
    set_compiler(iter::once(OWN_PROGRAM.into()).chain(env::args_os().skip(1)).collect());
    ISOLATED.store(true, Ordering::Relaxed);
    Ok(())
}

pub fn note_job_started() {
    JOB_STARTED.store(true, Ordering::Relaxed);
}

/// The library for the dashboard, whose clients must not be able to exhaust the trainer's process.
pub fn served_library() -> Arc<dyn Library> {
    if ISOLATED.load(Ordering::Relaxed) { library() } else { Arc::new(WithoutUploads(library())) }
}

struct WithoutUploads(Arc<dyn Library>);

impl Library for WithoutUploads {
    fn upload(&self, _: &str, _: Vec<u8>) -> Result<PolicyInfo, Refusal> {
        Err(Refusal::Conflict(
            "this job takes no uploads, as it cannot limit their compilation; call bucketline::isolate_compiler first \
             in its main"
                .into(),
        ))
    }

    fn list(&self) -> Result<Vec<PolicyInfo>, Refusal> {
        self.0.list()
    }

    fn find(&self, name: &str, sha256: Option<&str>) -> Result<Component, Refusal> {
        self.0.find(name, sha256)
    }

    fn bucketing(&self, component: &Component, config: &Value) -> Result<Box<dyn Bucketing>, Refusal> {
        self.0.bucketing(component, config)
    }

    fn reducing(&self, component: &Component, config: &Value) -> Result<Box<dyn Reducing>, Refusal> {
        self.0.reducing(component, config)
    }

    fn codec(&self, component: &Component, config: &Value) -> Result<Box<dyn Codec>, Refusal> {
        self.0.codec(component, config)
    }
}
