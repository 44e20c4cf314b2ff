//! The reducer between replicas, whose buckets are the framework's groups.

use std::collections::HashMap;
use std::sync::Arc;

use bucketline_collectives::ChannelQueue;
use bucketline_core::{
    Bucketing, Codec, Component, Guest, Library, LogLine, ModelFacts, PolicyError, PolicyInfo, Reducing, Refusal,
};
use bucketline_runtime::{Reducer, Result, Selected, Selection, Setup};
use serde_json::Value;

use crate::model::Model;
use crate::policy::{library, select};

/// What plans and the history give as the bucketing policy.
pub const BUCKETING: &str = "fsdp-groups";
pub const FIXED: &str = "a sharded model's buckets are its FSDP groups, so it takes no bucketing policy";

/// Each as the names of its parameters.
pub type Groups = Vec<Vec<String>>;

/// A collective call, among the ranks that hold the same shards. The reducer starts under `mean`, and is not shown.
pub fn start_between_replicas(queue: ChannelQueue, setup: Setup, groups: &Groups) -> Result<(Model, Reducer)> {
    let numbered = groups.iter().enumerate().flat_map(|(at, names)| names.iter().map(move |name| (name.clone(), at)));
    let (queue, library) = (Arc::new(queue), Arc::new(ByGroup(Arc::new(numbered.collect()))));
    let reducer = Reducer::new(Arc::clone(&queue), setup, library, || {
        let by_group = Component { name: BUCKETING.into(), sha256: String::new(), bytes: Arc::default() };
        let reduction = Some(select("mean".as_ref(), "{}")?);
        Ok(Selection { bucketing: Some(Selected::new(by_group, &Value::Null)), reduction })
    })?;
    Ok((Model::hidden(queue, &reducer), reducer))
}

/// Each parameter's group. As a library it is the process's, with itself as the only bucketing policy.
struct ByGroup(Arc<HashMap<String, usize>>);

impl Guest for ByGroup {
    fn take_log(&mut self) -> Vec<LogLine> {
        Vec::new()
    }
}

impl Bucketing for ByGroup {
    fn plan(&mut self, model: &ModelFacts) -> Result<Vec<Vec<usize>>, PolicyError> {
        let mut buckets = HashMap::<_, Vec<usize>>::new();
        for (position, facts) in model.parameters.iter().enumerate() {
            let parameter = &facts.parameter;
            buckets.entry((self.0.get(&parameter.name), parameter.device, parameter.dtype)).or_default().push(position);
        }
        let mut buckets = Vec::from_iter(buckets);
        buckets.sort_by_key(|((group, ..), positions)| (*group, positions[0]));
        Ok(buckets.into_iter().map(|(_, positions)| positions).collect())
    }
}

impl Library for ByGroup {
    fn list(&self) -> Result<Vec<PolicyInfo>, Refusal> {
        library().list()
    }

    fn upload(&self, name: &str, bytes: Vec<u8>) -> Result<PolicyInfo, Refusal> {
        library().upload(name, bytes)
    }

    fn find(&self, name: &str, sha256: Option<&str>) -> Result<Component, Refusal> {
        library().find(name, sha256)
    }

    fn bucketing(&self, component: &Component, _: &Value) -> Result<Box<dyn Bucketing>, Refusal> {
        if !component.bytes.is_empty() {
            return Err(Refusal::Conflict(FIXED.into()));
        }
        Ok(Box::new(Self(Arc::clone(&self.0))))
    }

    fn reducing(&self, component: &Component, config: &Value) -> Result<Box<dyn Reducing>, Refusal> {
        library().reducing(component, config)
    }

    fn codec(&self, component: &Component, config: &Value) -> Result<Box<dyn Codec>, Refusal> {
        library().codec(component, config)
    }
}
