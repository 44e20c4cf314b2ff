//! Ranks as threads, each with a reducer of f32 vectors.

#[path = "../../../collectives/tests/support/memory_store.rs"]
mod memory_store;

use std::sync::{Arc, Barrier};
use std::thread;
use std::time::Duration;

use bucketline_collectives::{Channel, ChannelQueue, Membership};
use bucketline_core::*;
use bucketline_runtime::{Result, *};
use serde_json::{Value, json};

use self::memory_store::MemoryStore;
use crate::fakes::{FakeLibrary, selected};

struct Vectors<'a>(&'a [Vec<f32>]);

impl Trainer for Vectors<'_> {
    fn read(&mut self, parameters: &[usize], _: bool, visit: &mut Visitor<'_>) -> Result<()> {
        parameters.iter().try_for_each(|&at| visit(at, Some(Gradient::Dense(bytemuck::cast_slice(&self.0[at])))))
    }
}

pub struct Rank {
    pub rank: usize,
    pub reducer: Reducer,
}

impl Rank {
    #[allow(unsafe_code)]
    pub fn step(&mut self, gradients: &[Vec<f32>]) -> Result<Vec<Vec<f32>>> {
        self.reducer.begin(StepOptions::default(), Forecast::default(), &mut ())?;
        for (at, gradient) in gradients.iter().enumerate().rev() {
            self.reducer.arrive(at, Some(Gradient::Dense(bytemuck::cast_slice(gradient))))?;
            self.reducer.launch_due(&mut ())?;
        }
        let mut results = vec![Vec::new(); gradients.len()];
        for (at, reduced) in self.reducer.finish(&mut Vectors(gradients))? {
            let Reduced::Dense(lease) = reduced else { panic!("parameter {at} came back sparse") };
            // SAFETY: the step has ended, so nothing writes to the lease.
            results[at] = bytemuck::pod_collect_to_vec(unsafe { &*lease.as_raw() });
        }
        Ok(results)
    }
}

pub fn recipe(recipe: Recipe) -> Value {
    json!(recipe)
}

/// Runs `body` on `size` ranks whose parameters have `lengths`, under the named reduction policy.
pub fn on_ranks(
    size: usize,
    lengths: &[usize],
    buckets: &[usize],
    reduction: (&str, Recipe),
    body: impl Fn(&mut Rank) + Sync,
) {
    let (store, all_done) = (MemoryStore::default(), Barrier::new(size));
    let parameter = |(index, &length): (usize, &usize)| Parameter {
        name: index.to_string(),
        shape: vec![length],
        dtype: DType::F32,
        device: Device::Cpu,
        layout: Layout::Dense,
        trainable: true,
    };
    let run = |rank| {
        let channel = Channel::connect(&store, "test", Membership { rank, size, timeout: Duration::from_secs(30) });
        let choose = || {
            Ok(Selection {
                bucketing: selected("listed", json!(buckets)),
                reduction: selected(reduction.0, recipe(reduction.1)),
            })
        };
        let queue = Arc::new(ChannelQueue::new(channel.unwrap()));
        let parameters = lengths.iter().enumerate().map(parameter).collect();
        let setup = Setup { parameters, ..Setup::default() };
        let reducer = Reducer::new(queue, setup, Arc::new(FakeLibrary { rank }), choose).unwrap();
        let mut me = Rank { rank, reducer };
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| body(&mut me)));
        // A process's locks go with the first of its channels to close, which would make the others look dead.
        all_done.wait();
        outcome.unwrap();
    };
    thread::scope(|scope| (0..size).for_each(|rank| drop(scope.spawn(move || run(rank)))));
}
