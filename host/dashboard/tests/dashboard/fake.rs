//! A library and a steering that note their calls and answer as a test tells them.

use std::sync::Arc;

use bucketline_core::{
    Bucketing, Codec, Component, Library, PolicyInfo, Preview, Reducing, Refusal, Steering, SwapRecord, SwapRequest,
    SwapState, World,
};
use parking_lot::{Mutex, RwLock};
use serde_json::{Value, json};

use crate::records::{plan, swap};
use crate::waiting::wait_until;

#[derive(Clone, Debug)]
pub enum Call {
    List,
    Upload(String, Vec<u8>),
    Preview(SwapRequest),
    Propose(SwapRequest),
}

#[derive(Clone, Default)]
pub enum Mood {
    #[default]
    Accept,
    Refuse(Refusal),
    Panic,
}

#[derive(Default)]
pub struct Fake {
    pub calls: Mutex<Vec<Call>>,
    pub mood: Mutex<Mood>,
    /// No call returns while a test holds this for writing.
    pub gate: RwLock<()>,
}

impl Fake {
    pub fn wait_for_calls(&self, count: usize) {
        wait_until("the calls have begun", || self.calls.lock().len() == count);
    }

    fn answer<T>(&self, call: Call, answer: T) -> Result<T, Refusal> {
        self.calls.lock().push(call);
        drop(self.gate.read());
        match self.mood.lock().clone() {
            Mood::Accept => Ok(answer),
            Mood::Refuse(refusal) => Err(refusal),
            Mood::Panic => panic!("the test asked for this panic"),
        }
    }
}

fn info(name: &str, bytes: usize, builtin: bool) -> PolicyInfo {
    let config_schema = json!({"type": "object"});
    PolicyInfo {
        name: name.into(),
        sha256: "ab12".into(),
        bytes,
        world: World::CustomReduction,
        builtin,
        config_schema,
    }
}

impl Library for Fake {
    fn list(&self) -> Result<Vec<PolicyInfo>, Refusal> {
        self.answer(Call::List, vec![info("top-k", 100, true)])
    }

    fn upload(&self, name: &str, bytes: Vec<u8>) -> Result<PolicyInfo, Refusal> {
        let info = info(name, bytes.len(), false);
        self.answer(Call::Upload(name.into(), bytes), info)
    }

    fn find(&self, _: &str, _: Option<&str>) -> Result<Component, Refusal> {
        unreachable!("the dashboard reads no component")
    }

    fn bucketing(&self, _: &Component, _: &Value) -> Result<Box<dyn Bucketing>, Refusal> {
        unreachable!("the dashboard starts no guest")
    }

    fn reducing(&self, _: &Component, _: &Value) -> Result<Box<dyn Reducing>, Refusal> {
        unreachable!("the dashboard starts no guest")
    }

    fn codec(&self, _: &Component, _: &Value) -> Result<Box<dyn Codec>, Refusal> {
        unreachable!("the dashboard starts no guest")
    }
}

impl Steering for Fake {
    fn preview(&self, request: &SwapRequest) -> Result<Preview, Refusal> {
        self.answer(Call::Preview(request.clone()), Preview { plan: plan(9), losses: Vec::new() })
    }

    fn propose(&self, request: &SwapRequest) -> Result<Arc<SwapRecord>, Refusal> {
        self.answer(Call::Propose(request.clone()), swap(1, SwapState::Pending))
    }
}
