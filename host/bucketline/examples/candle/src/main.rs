//! Trains a character model with candle on several ranks, and checks it against one process on the joined batches.
//!
//! `cargo run --release` starts two ranks. Under `torchrun --no-python` it is one rank of any number.

mod model;

use std::env;
use std::net::TcpListener;
use std::process::Command;
use std::time::Duration;

use bucketline::{Group, Reducer};
use candle_core::backprop::GradStore;
use candle_nn::{Optimizer, SGD};

use crate::model::{Model, shaped_like, values};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const STEPS: usize = 60;
/// For each rank.
const BATCH: usize = 16;
const LEARNING_RATE: f64 = 0.3;
/// The two runs sum in different orders, so they differ by rounding.
const TOLERANCE: f32 = 1e-4;

fn main() -> Result {
    bucketline::isolate_compiler()?;
    if env::var_os("RANK").is_none() {
        return start_ranks(2);
    }
    let group = Group::from_env(Duration::from_secs(120))?;
    let (model, alone) = (Model::new()?, Model::new()?);
    let mut builder = Reducer::builder(&group).name("characters");
    for ((name, parameter), (_, twin)) in model.parameters.iter().zip(&alone.parameters) {
        let mut weights = values(parameter)?;
        group.broadcast(&mut weights)?;
        parameter.set(&shaped_like(parameter, weights)?)?;
        twin.set(parameter)?;
        builder = builder.dense::<f32>(name, parameter.dims());
    }
    let mut reducer = builder.build()?;

    let (mut optimizer, mut optimizer_alone) = (sgd(&model)?, sgd(&alone)?);
    let joined = BATCH * group.size();
    for step in 0..STEPS {
        let batch = step * joined..(step + 1) * joined;
        let mut gradients = model.loss(batch.clone().skip(group.rank() * BATCH).take(BATCH))?.backward()?;
        average(&mut reducer, &model, &mut gradients)?;
        optimizer.step(&gradients)?;

        let loss = alone.loss(batch)?;
        optimizer_alone.backward_step(&loss)?;
        if group.rank() == 0 && (step % 20 == 0 || step + 1 == STEPS) {
            println!("step {step}: loss {:.3}", loss.to_scalar::<f32>()?);
        }
    }
    compare(group.rank(), &model, &alone)
}

/// Replaces this rank's gradients with their means over the ranks. candle has no hook for each gradient, so they are
/// reported after backward.
fn average(reducer: &mut Reducer, model: &Model, gradients: &mut GradStore) -> Result {
    let mut buffers = Vec::new();
    for (name, parameter) in &model.parameters {
        buffers.push(values(gradients.get(parameter).ok_or_else(|| format!("{name} has no gradient"))?)?);
    }
    let mut step = reducer.step()?;
    for ((name, _), buffer) in model.parameters.iter().zip(&mut buffers) {
        step.dense(name, buffer)?;
    }
    step.finish()?;
    for ((_, parameter), mean) in model.parameters.iter().zip(buffers) {
        gradients.insert(parameter, shaped_like(parameter, mean)?);
    }
    Ok(())
}

fn sgd(model: &Model) -> Result<SGD> {
    Ok(SGD::new(model.parameters.iter().map(|(_, parameter)| parameter.clone()).collect(), LEARNING_RATE)?)
}

fn compare(rank: usize, model: &Model, alone: &Model) -> Result {
    let mut differences = Vec::new();
    for ((_, parameter), (_, twin)) in model.parameters.iter().zip(&alone.parameters) {
        differences.extend(values(&parameter.sub(twin)?.abs()?)?);
    }
    // Unlike `f32::max`, this order keeps a NaN.
    let largest = differences.into_iter().max_by(f32::total_cmp).unwrap_or_default();
    println!("rank {rank}: the weights differ from one process's by {largest:.1e} at most");
    if largest <= TOLERANCE { Ok(()) } else { Err(format!("that is more than {TOLERANCE:e}").into()) }
}

/// Starts this program once for each rank, with the variables that torchrun would set.
fn start_ranks(size: usize) -> Result {
    let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    let mut command = Command::new(env::current_exe()?);
    command.env("WORLD_SIZE", size.to_string()).env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", port.to_string());
    let mut ranks = Vec::new();
    for rank in 0..size {
        ranks.push(command.env("RANK", rank.to_string()).spawn()?);
    }
    let mut all_passed = true;
    for mut rank in ranks {
        all_passed &= rank.wait()?.success();
    }
    if all_passed { Ok(()) } else { Err("a rank failed".into()) }
}
