//! Why a policy did not load.

use bucketline_core::{MAX_COMPONENT_BYTES, PolicyError, Refusal, World};

use crate::bindings::{PACKAGE, VERSION};
use crate::guest_log::printable;
use crate::limits::{COMPILE_CPU_SECONDS, COMPILE_MEMORY_BYTES, COMPILERS};

const HOW_TO_BUILD: &str = "`bucketline policy build` makes one";

/// Why a policy did not load. Each message goes on from the policy's name.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    #[error(
        "is {0} bytes long, over the limit of {mib} MiB; build it in release mode, without debug information",
        mib = MAX_COMPONENT_BYTES >> 20
    )]
    TooLarge(usize),
    #[error("does not have the SHA-256 that came with it, so it was damaged on the way; send it again")]
    WrongHash,
    #[error("is not binary WebAssembly; give a policy's .wasm component: {HOW_TO_BUILD}")]
    NotWasm,
    #[error("is a core WebAssembly module, not a component; `wasm-tools component new` wraps one, and {HOW_TO_BUILD}")]
    CoreModule,
    #[error("is not a valid component ({0}); copy it again or rebuild it")]
    Invalid(String),
    #[error(
        "implements none of the worlds bucketing, reduction and custom-reduction of {PACKAGE}@{VERSION}, as it \
         exports {0}; build it for one of them: `bucketline policy new` starts such a project"
    )]
    NoWorld(String),
    #[error("uses `{0}`, but this bucketline has version {VERSION} of the contract; rebuild it against wit/{VERSION}")]
    OtherVersion(String),
    #[error(
        "imports `{0}`, which the sandbox does not provide; remove the code that needs it, or build it for \
         wasm32-unknown-unknown (with componentize-py, pass --stub-wasi)"
    )]
    ForbiddenImport(String),
    #[error(
        "does not fit version {VERSION} of the contract ({0}); rebuild it against wit/{VERSION}, or upgrade bucketline"
    )]
    Mismatch(String),
    #[error(
        "is a {} policy, but a {} policy is needed here; `bucketline policy list` shows each one's world",
        name(*found),
        name(*wanted)
    )]
    WrongWorld { found: World, wanted: World },
    #[error("was given the config {0}, which is not a JSON object; give {{}} for the defaults")]
    ConfigNotObject(String),
    #[error("refused its config: {0}")]
    Config(String),
    #[error("faulted while starting, and must be fixed and rebuilt: {0}")]
    Fault(String),
    #[error("describes its config by something other than a JSON object ({0}); have `schema` return a JSON Schema")]
    Schema(String),
    #[error(
        "could not be compiled within {COMPILE_CPU_SECONDS} s of processor time and {gib} GiB of memory ({0}); make it \
         smaller, or split its largest functions",
        gib = COMPILE_MEMORY_BYTES >> 30
    )]
    TooCostly(String),
    #[error("cannot be compiled now, as {COMPILERS} others are being compiled; try again when one is done")]
    Busy,
    #[error("could not be loaded, through no fault of its own: {0}")]
    Host(String),
}

impl LoadError {
    /// What the user of `policy` is told.
    pub fn refusal(self, policy: &str) -> Refusal {
        let text = format!("the policy `{}` {self}", printable(policy));
        match self {
            Self::TooLarge(_) => Refusal::TooLarge(text),
            Self::Busy => Refusal::Busy(text),
            Self::Host(_) => Refusal::Host(text),
            _ => Refusal::Invalid(text),
        }
    }
}

/// For an error while a policy starts, when all that it can refuse is its config.
impl From<PolicyError> for LoadError {
    fn from(error: PolicyError) -> Self {
        match error {
            PolicyError::Refused(reason) => Self::Config(reason),
            PolicyError::Fault(cause) => Self::Fault(cause),
        }
    }
}

/// One of wasmtime's errors, which may quote a component, with its causes.
pub fn explain(error: wasmtime::Error) -> String {
    printable(&format!("{error:#}"))
}

fn name(world: World) -> &'static str {
    match world {
        World::Bucketing => "bucketing",
        World::Reduction => "reduction",
        World::CustomReduction => "custom-reduction",
    }
}
