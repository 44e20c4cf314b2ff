//! Where policies come from.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Bucketing, Codec, Reducing};

/// The longest component that is accepted.
pub const MAX_COMPONENT_BYTES: usize = 64 << 20;

/// The WIT world that a component implements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum World {
    /// It gives buckets.
    Bucketing,
    /// It gives recipes.
    Reduction,
    /// It gives recipes, and can reduce a bucket itself.
    CustomReduction,
}

/// A component under a name.
#[derive(Clone, Serialize, Deserialize)]
pub struct Component {
    /// Its name.
    pub name: String,
    /// The SHA-256 of `bytes`, in lower-case hex.
    pub sha256: String,
    /// WebAssembly, never compiled code.
    pub bytes: Arc<[u8]>,
}

/// What a library says of a component.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[schemars(rename = "Policy")]
pub struct PolicyInfo {
    /// Its name.
    pub name: String,
    /// The SHA-256 of its bytes, in lower-case hex.
    pub sha256: String,
    /// Its length.
    pub bytes: usize,
    /// Its world.
    pub world: World,
    /// Whether it ships with bucketline.
    pub builtin: bool,
    /// The JSON Schema of its config.
    #[schemars(extend("type" = ["object", "boolean"]))]
    pub config_schema: Value,
}

/// Why a request about policies was turned down. Nothing has changed. The text names the cause and the remedy.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Refusal {
    /// There is no such policy or swap.
    #[error("{0}")]
    Unknown(String),
    /// The name, the component, the config or the resulting plan is at fault.
    #[error("{0}")]
    Invalid(String),
    /// The component is too long, or the library is full.
    #[error("{0}")]
    TooLarge(String),
    /// It cannot be done as things stand, such as replacing a built-in policy or changing a frozen plan.
    #[error("{0}")]
    Conflict(String),
    /// Too much is waiting already; it may work later.
    #[error("{0}")]
    Busy(String),
    /// The host is at fault, not the request.
    #[error("{0}")]
    Host(String),
}

/// A process's policies. Calls may compile, and so take seconds; none holds up another.
pub trait Library: Send + Sync {
    /// The built-in policies, and the latest upload under each name.
    fn list(&self) -> Result<Vec<PolicyInfo>, Refusal>;

    /// Checks and compiles `bytes`, and keeps them under `name` in place of any earlier upload.
    fn upload(&self, name: &str, bytes: Vec<u8>) -> Result<PolicyInfo, Refusal>;

    /// The component of that name: the latest, or else the one with `sha256`, even if it has been replaced.
    fn find(&self, name: &str, sha256: Option<&str>) -> Result<Component, Refusal>;

    /// Starts a bucketing policy. The component need not be in this library.
    fn bucketing(&self, component: &Component, config: &Value) -> Result<Box<dyn Bucketing>, Refusal>;

    /// Starts a reduction policy, of either world, for its recipes.
    fn reducing(&self, component: &Component, config: &Value) -> Result<Box<dyn Reducing>, Refusal>;

    /// Starts a custom reduction policy for its `encode` and `combine`.
    fn codec(&self, component: &Component, config: &Value) -> Result<Box<dyn Codec>, Refusal>;
}
