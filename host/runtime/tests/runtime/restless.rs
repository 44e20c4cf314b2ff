//! A bucketing policy whose reviews a test answers.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::mpsc::{Receiver, Sender};

use bucketline_core::*;
use serde_json::Value;

pub type Answer = Result<Vec<Vec<usize>>, PolicyError>;
pub type Ends = (Sender<ModelFacts>, Receiver<Answer>);

pub const TOGETHER: fn() -> Answer = || Ok(vec![vec![0, 1]]);

/// By the name that a policy's config gives.
pub static ENDS: Mutex<BTreeMap<String, Ends>> = Mutex::new(BTreeMap::new());

/// Plans one bucket, and asks to be called again after three steps. The test answers those calls.
pub struct Restless(Ends);

impl Restless {
    pub fn new(config: &Value) -> Self {
        Self(ENDS.lock().unwrap().remove(config.as_str().unwrap()).unwrap())
    }
}

impl Guest for Restless {
    fn again_after(&self) -> Option<u32> {
        Some(3)
    }

    fn take_log(&mut self) -> Vec<LogLine> {
        Vec::new()
    }
}

impl Bucketing for Restless {
    fn plan(&mut self, model: &ModelFacts) -> Answer {
        if model.timed_steps.is_empty() {
            return TOGETHER();
        }
        _ = self.0.0.send(model.clone());
        self.0.1.recv().unwrap_or_else(|_| TOGETHER())
    }
}
