//! What a policy's failure means for the job now.

use bucketline_core::{FaultRecord, SwapRecord, SwapState};
use schemars::JsonSchema;
use serde::Serialize;

/// The latest failure of a policy, until another swap is applied.
#[derive(Debug, Serialize, JsonSchema)]
pub(crate) struct FaultStatus {
    /// What failed and what followed, in whole sentences.
    text: String,
    /// How often that policy has failed since the last swap.
    count: u64,
    latest: FaultRecord,
}

impl FaultStatus {
    /// `entry` is the one that the history got for this fault, or for an earlier one of the same policy.
    pub(crate) fn of(latest: &FaultRecord, count: u64, entry: Option<&SwapRecord>) -> Self {
        let FaultRecord { step, rank, policy, .. } = latest;
        let holds =
            |swap: &SwapRecord| [&swap.bucketing, &swap.reduction].into_iter().flatten().any(|one| one.name == *policy);
        let outcome = match entry {
            Some(swap) if swap.state == SwapState::Failed => " The swap was called off.",
            Some(swap) if holds(swap) => " Backward raises each time, until another policy is swapped in.",
            Some(_) => " It was taken out, and training goes on without it.",
            None => "",
        };
        let times = if count > 1 { format!(" {count} times, last") } else { String::new() };
        let text = format!("The policy {policy} failed{times} on rank {rank} in step {step}.{outcome}");
        Self { text, count, latest: latest.clone() }
    }
}
