//! What the host keeps for an instance, which its imports read and write.

use std::collections::HashMap;

use bucketline_core::program::Instruction;
use bucketline_core::{ParameterFacts, Recipe, StepFacts};
use wasmtime::Result;

use crate::guest_log::GuestLog;
use crate::limits::{Footprint, HostCalls};

/// What the host keeps for an instance.
#[derive(Default)]
pub struct HostState {
    /// What its memories and tables hold.
    pub footprint: Footprint,
    /// On loan during a call, as the log outlasts an instance that faults.
    pub log: GuestLog,
    /// Replaced for each call.
    pub call: Call,
    pub(super) wasi: WasiState,
}

/// What the guest reads and writes during one call. It can reach only the parts whose resources it is lent.
#[derive(Default)]
pub struct Call {
    /// Behind `model`.
    pub facts: Facts,
    /// Behind `plan-builder`.
    pub plan: Plan,
    /// Behind `buckets` and `recipe-builder`.
    pub recipes: Recipes,
    /// Behind `chunk` and `encoding`.
    pub chunk: ChunkFacts,
    /// The calls so far to all of them.
    pub host_calls: HostCalls,
}

impl Call {
    pub(super) fn number(&mut self, number: usize) -> Result<u32> {
        self.host_calls.count(0)?;
        Ok(number.try_into()?)
    }
}

/// What a policy is told of the model.
#[derive(Default)]
pub struct Facts {
    pub(super) parameters: Vec<ParameterFacts>,
    pub(super) kinds: Vec<u32>,
    pub(super) ranks: usize,
    pub(super) hosts: usize,
    pub(super) timed_steps: Vec<StepFacts>,
}

/// The plan so far.
#[derive(Default)]
pub struct Plan {
    /// Each as positions in the model.
    pub buckets: Vec<Vec<usize>>,
    /// The steps after which it wants another call.
    pub again_after: Option<u32>,
    pub(super) entries: usize,
}

/// A plan's buckets, and their recipes so far.
#[derive(Default)]
pub struct Recipes {
    pub(super) buckets: Vec<Vec<u32>>,
    /// Each position's bucket.
    pub(super) bucket_of: HashMap<u32, usize>,
    pub(super) has_codec: bool,
    /// In the order of the buckets.
    pub written: Vec<Recipe>,
    /// Each with the position of its parameter.
    pub programs: Vec<(usize, Vec<Instruction>)>,
    pub(super) operations: usize,
    /// The steps after which the policy wants another call.
    pub again_after: Option<u32>,
}

/// What `encode` or `combine` is told, and the state that `encode` gave.
#[derive(Default)]
pub struct ChunkFacts {
    pub(super) step: u64,
    pub(super) len: usize,
    pub(super) max_encoded_bytes: usize,
    pub(super) spans: Vec<Span>,
    pub(super) rank: usize,
    pub(super) loss_scale: Option<f32>,
    pub(super) state_len: usize,
    /// As long as the state that it replaces.
    pub new_state: Option<Vec<f32>>,
}

pub(super) struct Span {
    pub(super) parameter: String,
    pub(super) offset: usize,
    pub(super) len: usize,
}

/// What WASI keeps for an instance.
#[derive(Default)]
pub(super) struct WasiState {
    pub(super) handles: usize,
    pub(super) random: u64,
}
