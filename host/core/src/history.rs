//! Changes of policy, as they are asked for and recorded.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use crate::{LogLevel, Preview, Refusal};

/// The most entries in a model's history.
pub const MAX_SWAPS_KEPT: usize = 4096;

/// A policy with its config, as a request or the history names it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PolicyChoice {
    /// Its name in the library.
    pub name: String,
    /// Which upload under that name. A request may leave it out, and then means the latest.
    #[serde(default)]
    pub sha256: Option<String>,
    /// A JSON object; null means an empty one.
    #[serde(default)]
    #[schemars(extend("type" = ["object", "null"]))]
    pub config: Value,
}

/// A change of either policy or both. One that is left out stays as it is.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SwapRequest {
    /// The new bucketing policy.
    pub bucketing: Option<PolicyChoice>,
    /// The new reduction policy.
    pub reduction: Option<PolicyChoice>,
    /// Instead of those: the `id` of an entry in the history, whose policies are to hold again.
    pub swap: Option<u64>,
}

/// How far a swap has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum SwapState {
    /// Accepted, and waiting for the end of a step at which every rank is prepared.
    Pending,
    /// Every rank switched to it.
    Applied,
    /// Some rank could not prepare it, so it never held.
    Failed,
}

/// An entry in a model's history. Entry 0 has the policies that it was wrapped with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Swap")]
pub struct SwapRecord {
    /// Counts from 0.
    pub id: u64,
    /// How far it has come.
    pub state: SwapState,
    /// Once applied, the first step under it.
    pub step: Option<u64>,
    /// Once applied, the first plan under it.
    pub plan_version: Option<u64>,
    /// Its bucketing policy; none where a faulty one was taken out.
    #[serde(deserialize_with = "recorded_choice")]
    pub bucketing: Option<PolicyChoice>,
    /// Its reduction policy; none where a faulty one was taken out.
    #[serde(deserialize_with = "recorded_choice")]
    pub reduction: Option<PolicyChoice>,
    /// Why it failed, or the fault for which the host made this swap.
    pub fault: Option<FaultRecord>,
}

/// Unlike a request, a record may come from a later release, and so have fields that this one does not know.
fn recorded_choice<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<PolicyChoice>, D::Error> {
    #[derive(Deserialize)]
    struct Recorded {
        name: String,
        sha256: Option<String>,
        config: Value,
    }

    Ok(Option::deserialize(deserializer)?.map(|Recorded { name, sha256, config }| PolicyChoice {
        name,
        sha256,
        config,
    }))
}

/// A policy's failure in a running job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Fault")]
pub struct FaultRecord {
    /// The step in which it failed.
    pub step: u64,
    /// The first rank on which it failed.
    pub rank: usize,
    /// The policy's name.
    pub policy: String,
    /// The cause, with the guest's backtrace where there is one.
    pub error: String,
}

/// A line that a guest wrote.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "LogLine")]
pub struct LogRecord {
    /// The step during or before which it was written.
    pub step: u64,
    /// The rank that ran the guest.
    pub rank: usize,
    /// The policy's name.
    pub policy: String,
    /// How much it matters.
    pub level: LogLevel,
    /// The guest's own text.
    pub text: String,
}

/// Changes a running model's policies from any thread of rank 0. Both calls may compile, and so take seconds.
pub trait Steering: Send + Sync {
    /// Tries `request` against the real model, and returns the plan that it would give. Nothing changes.
    fn preview(&self, request: &SwapRequest) -> Result<Preview, Refusal>;

    /// Tries `request` likewise, and queues it. Returns the pending entry of the history.
    fn propose(&self, request: &SwapRequest) -> Result<Arc<SwapRecord>, Refusal>;
}
