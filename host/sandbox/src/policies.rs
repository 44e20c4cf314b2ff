//! The reducer's policy traits, served by running components.

use std::mem;

use bucketline_core::program::Instruction;
use bucketline_core::{
    Bucketing, Chunk, Codec, Encoding, Guest, LogLine, ModelFacts, PolicyError, Recipe, Reducing, World,
};
use wasmtime::component::Resource;
use wasmtime::ensure;

use crate::imports::{Call, ChunkFacts, Facts, Recipes};
use crate::instance::Runner;
use crate::limits;

/// A call lends at most one resource of each type, so their handles need no table.
fn lent<T: 'static>() -> Resource<T> {
    Resource::new_borrow(0)
}

/// A policy that gives buckets or recipes. Their size is bounded, but the reducer validates them.
pub struct Planner {
    runner: Runner,
    again_after: Option<u32>,
    programs: Vec<(usize, Vec<Instruction>)>,
}

impl Planner {
    /// One that has not planned yet.
    pub fn new(runner: Runner) -> Self {
        Self { runner, again_after: None, programs: Vec::new() }
    }
}

impl Guest for Planner {
    fn take_log(&mut self) -> Vec<LogLine> {
        self.runner.take_log()
    }

    fn again_after(&self) -> Option<u32> {
        self.again_after
    }
}

impl Bucketing for Planner {
    fn plan(&mut self, model: &ModelFacts) -> Result<Vec<Vec<usize>>, PolicyError> {
        let plan = self.runner.call_on_new_thread(|store, exports| {
            store.data_mut().call = Call { facts: Facts::new(model), ..Call::default() };
            let (answer,) = exports.plan(store)?.call(&mut *store, (lent(), lent()))?;
            Ok(answer.map(|()| mem::take(&mut store.data_mut().call.plan)))
        });
        self.again_after = plan.as_ref().ok().and_then(|plan| plan.again_after);
        Ok(plan?.buckets)
    }
}

impl Reducing for Planner {
    fn recipes(&mut self, model: &ModelFacts, buckets: &[Vec<usize>]) -> Result<Vec<Recipe>, PolicyError> {
        let recipes = Recipes::new(buckets, self.runner.world() == World::CustomReduction);
        let given = self.runner.call_on_new_thread(|store, exports| {
            store.data_mut().call = Call { facts: Facts::new(model), recipes, ..Call::default() };
            let (answer,) = exports.write_recipes(store)?.call(&mut *store, (lent(), lent(), lent()))?;
            Ok(answer.map(|()| mem::take(&mut store.data_mut().call.recipes)))
        })?;
        (self.programs, self.again_after) = (given.programs, given.again_after);
        Ok(given.written)
    }

    fn take_programs(&mut self) -> Vec<(usize, Vec<Instruction>)> {
        mem::take(&mut self.programs)
    }
}

/// A custom reduction. Its two instances share nothing, so that `combine` cannot learn its rank.
pub struct CustomCodec {
    /// Runs `encode`.
    pub encoder: Runner,
    /// Runs `combine`.
    pub combiner: Runner,
}

impl Guest for CustomCodec {
    fn take_log(&mut self) -> Vec<LogLine> {
        [self.encoder.take_log(), self.combiner.take_log()].concat()
    }
}

impl Codec for CustomCodec {
    fn encode(&mut self, chunk: Chunk<'_>, encoding: Encoding<'_>) -> Result<Vec<u8>, PolicyError> {
        self.encoder.call(limits::encode_fuel(chunk.len), |store, exports| {
            store.data_mut().call.chunk = ChunkFacts::encoding(chunk, &encoding);
            let (answer,) =
                exports.encode(store)?.call(&mut *store, (lent(), lent(), encoding.values, encoding.state))?;
            if let Ok(bytes) = &answer {
                let (length, limit) = (bytes.len(), chunk.max_encoded_bytes());
                ensure!(
                    length <= limit,
                    "encode gave {length} bytes for {} values, over the limit of {limit}",
                    chunk.len
                );
                if let Some(state) = &store.data().call.chunk.new_state {
                    encoding.state.copy_from_slice(state);
                }
            }
            Ok(answer)
        })
    }

    fn combine(&mut self, chunk: Chunk<'_>, parts: &[&[u8]], result: &mut [f32]) -> Result<(), PolicyError> {
        self.combiner.call(limits::combine_fuel(chunk.len, parts.len()), |store, exports| {
            store.data_mut().call.chunk = ChunkFacts::combining(chunk);
            let (answer,) = exports.combine(store)?.call(store, (lent(), parts))?;
            if let Ok(values) = &answer {
                let (found, wanted) = (values.len(), result.len());
                ensure!(found == wanted, "combine gave {found} values for a chunk of {wanted}; give one for each");
                result.copy_from_slice(values);
            }
            Ok(answer.map(drop))
        })
    }
}
