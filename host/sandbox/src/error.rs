//! Why a policy did not load.

use crate::bindings::{EXPORTS, IMPORTS, PACKAGE, VERSION};
use crate::limits::MAX_COMPONENT_BYTES;

const HOW_TO_BUILD: &str = "`guest-policies/build path/to/crate` builds one";

/// Why a policy did not load. A message does not name the policy: the caller knows where it came from.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LoadError {
    /// It is longer than [`MAX_COMPONENT_BYTES`].
    #[error(
        "it is {bytes} bytes long, over the limit of {} MiB; build it in release mode and strip it",
        MAX_COMPONENT_BYTES >> 20
    )]
    TooLarge {
        /// Its length.
        bytes: usize,
    },
    /// It does not start as binary WebAssembly does.
    #[error("it is not binary WebAssembly; give a policy's .wasm component: {HOW_TO_BUILD}")]
    NotWasm,
    /// It is a module that was never wrapped as a component.
    #[error(
        "it is a core WebAssembly module, not a component; `wasm-tools component new` wraps one, and {HOW_TO_BUILD}"
    )]
    CoreModule,
    /// It is damaged, or uses a WebAssembly feature that is switched off.
    #[error("it is not a valid component ({0}); copy it again or rebuild it")]
    Invalid(String),
    /// It lacks an export of the `bucketing` world.
    #[error(
        "it is not a bucketing policy, as it does not export `{PACKAGE}/{missing}`; build it for the world \
         `{PACKAGE}/bucketing@{VERSION}`, which exports {}",
        EXPORTS.join(" and ")
    )]
    OtherWorld {
        /// The interface that it lacks.
        missing: &'static str,
    },
    /// It was built for another major version of the contract.
    #[error(
        "it uses `{interface}`, but this bucketline speaks version {VERSION}; rebuild it against wit/{VERSION}, or \
         install the bucketline that it was built for"
    )]
    OtherVersion {
        /// An interface that it uses, with its version.
        interface: String,
    },
    /// It imports something that the sandbox does not offer.
    #[error(
        "it imports `{import}`, but a policy may import only these from {PACKAGE}: {}; remove what needs it, and build \
         for wasm32-unknown-unknown",
        IMPORTS.join(", ")
    )]
    ForbiddenImport {
        /// The import's name.
        import: String,
    },
    /// Its interfaces have the right names, but not the functions of this version of the contract.
    #[error(
        "it does not fit version {VERSION} of {PACKAGE} ({0}); upgrade bucketline, or rebuild it against wit/{VERSION}"
    )]
    Mismatch(String),
    /// It refused the config.
    #[error("its config is wrong: {0}")]
    Config(String),
    /// It trapped or ran into a limit while starting, or its schema is not JSON.
    #[error("it faulted while starting: {0}; fix the policy, or choose another")]
    Fault(String),
    /// The host could not start its engine or a thread.
    #[error("the sandbox could not start: {0}; check this process's limits on memory and threads")]
    Unavailable(String),
}
