//! A library whose policies are named by what they do.

use std::sync::Arc;

use bucketline_core::program::Instruction;
use bucketline_core::*;
use bucketline_runtime::Selected;
use serde_json::Value;

use crate::restless::Restless;

/// A bucketing policy's config lists its buckets; a reduction policy's is the recipe of every dense bucket.
pub struct FakeLibrary {
    pub rank: usize,
}

pub fn selected(name: &str, config: Value) -> Option<Selected> {
    Some(Selected::new(component(name), &config))
}

fn component(name: &str) -> Component {
    Component { name: name.into(), sha256: "0".into(), bytes: Arc::new([]) }
}

struct Fake {
    name: String,
    config: Value,
    rank: usize,
}

impl FakeLibrary {
    fn start(&self, component: &Component, config: &Value) -> Box<Fake> {
        Box::new(Fake { name: component.name.clone(), config: config.clone(), rank: self.rank })
    }
}

impl Library for FakeLibrary {
    fn list(&self) -> Result<Vec<PolicyInfo>, Refusal> {
        Ok(Vec::new())
    }

    fn upload(&self, _: &str, _: Vec<u8>) -> Result<PolicyInfo, Refusal> {
        Err(Refusal::Conflict("this library is fixed".into()))
    }

    fn find(&self, name: &str, _: Option<&str>) -> Result<Component, Refusal> {
        Ok(component(name))
    }

    fn bucketing(&self, component: &Component, config: &Value) -> Result<Box<dyn Bucketing>, Refusal> {
        if component.name == "restless" {
            return Ok(Box::new(Restless::new(config)));
        }
        Ok(self.start(component, config))
    }

    fn reducing(&self, component: &Component, config: &Value) -> Result<Box<dyn Reducing>, Refusal> {
        if component.name == "programs" {
            return Ok(Box::new(GivenPrograms {
                all: serde_json::from_value(config.clone()).unwrap(),
                given: Vec::new(),
            }));
        }
        Ok(self.start(component, config))
    }

    fn codec(&self, component: &Component, config: &Value) -> Result<Box<dyn Codec>, Refusal> {
        if component.name == "unloadable-on-rank-2" && self.rank == 2 {
            return Err(Refusal::Host("no memory".into()));
        }
        Ok(self.start(component, config))
    }
}

impl Guest for Fake {
    fn take_log(&mut self) -> Vec<LogLine> {
        Vec::new()
    }
}

impl Bucketing for Fake {
    /// The config has a bucket's number for each parameter, which is named by its index.
    fn plan(&mut self, model: &ModelFacts) -> Result<Vec<Vec<usize>>, PolicyError> {
        let mut buckets = vec![Vec::new(); 16];
        for (position, facts) in model.parameters.iter().enumerate() {
            let index: usize = facts.parameter.name.parse().unwrap();
            buckets[self.config[index].as_u64().unwrap_or(0) as usize].push(position);
        }
        Ok(buckets)
    }
}

impl Reducing for Fake {
    fn recipes(&mut self, _: &ModelFacts, buckets: &[Vec<usize>]) -> Result<Vec<Recipe>, PolicyError> {
        Ok(vec![serde_json::from_value(self.config.clone()).unwrap(); buckets.len()])
    }
}

/// Sends its gradient plus its state, and counts the steps in that state. The result is rank 0's part.
impl Codec for Fake {
    fn encode(&mut self, _: Chunk<'_>, encoding: Encoding<'_>) -> Result<Vec<u8>, PolicyError> {
        let sent: Vec<f32> = encoding.values.iter().zip(&*encoding.state).map(|(value, kept)| value + kept).collect();
        encoding.state.iter_mut().for_each(|kept| *kept += 100.0);
        Ok(bytemuck::cast_slice(&sent).to_vec())
    }

    fn combine(&mut self, chunk: Chunk<'_>, parts: &[&[u8]], result: &mut [f32]) -> Result<(), PolicyError> {
        bytemuck::cast_slice_mut(result).copy_from_slice(parts[0]);
        if self.name == "diverges-in-step-2" && chunk.step == 2 {
            result[0] += self.rank as f32;
        }
        Ok(())
    }
}

/// Its config has a program for each parameter, or an empty list.
struct GivenPrograms {
    all: Vec<Vec<Instruction>>,
    given: Vec<(usize, Vec<Instruction>)>,
}

impl Guest for GivenPrograms {
    fn take_log(&mut self) -> Vec<LogLine> {
        Vec::new()
    }
}

impl Reducing for GivenPrograms {
    fn recipes(&mut self, model: &ModelFacts, buckets: &[Vec<usize>]) -> Result<Vec<Recipe>, PolicyError> {
        let programs =
            model.parameters.iter().map(|facts| self.all[facts.parameter.name.parse::<usize>().unwrap()].clone());
        self.given = programs.enumerate().filter(|(_, program)| !program.is_empty()).collect();
        Ok(vec![Recipe { custom: Some(Fallback::Mean), ..Recipe::default() }; buckets.len()])
    }

    fn take_programs(&mut self) -> Vec<(usize, Vec<Instruction>)> {
        std::mem::take(&mut self.given)
    }
}
