//! Tries a reduction policy on seeded gradients, with threads for ranks.

use std::path::Path;
use std::sync::mpsc;
use std::thread;

use bucketline_core::{Layout, Parameter};
use bucketline_kernels::compress::{fill_with_noise, mix};
use bucketline_telemetry::Event;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::store::Table;
use crate::{Error, Group, Policy, Reducer};

const MOST_RANKS: usize = 8;
const MOST_VALUES: usize = 1 << 21;
const STEPS: u64 = 8;

/// What a policy did. An error is the norm of the difference from the true mean, as a share of that mean's.
#[derive(Debug, Serialize)]
pub struct Trial {
    ranks: usize,
    steps: u64,
    parameters: usize,
    /// By rank 0 in the last step.
    bytes_sent: u64,
    bytes_sent_under_mean: u64,
    last_step_error: f64,
    /// Of the sum over the steps, which error feedback brings down.
    summed_error: f64,
}

/// Rank 0's gradients, by parameter.
struct Results {
    last: Vec<Vec<f32>>,
    summed: Vec<Vec<f32>>,
    bytes_sent: u64,
    fault: Option<String>,
}

/// Runs the policy at `source` on as many of `model`'s dense parameters as a quick run allows, if there are any. It is an
/// error if the policy fails, or if its results could not train a model.
pub fn try_reduction(
    source: &Path,
    config: &Map<String, Value>,
    model: &[Parameter],
    ranks: usize,
) -> Result<Option<Trial>, String> {
    let (parameters, ranks) = (some_of(model), ranks.min(MOST_RANKS));
    if parameters.is_empty() {
        return Ok(None);
    }
    let policy = Policy::with_config(source, config.clone());
    let run = |policy| run(policy, &parameters, ranks).map_err(|error| format!("on seeded gradients: {error}"));
    let (tried, exact) = (run(&policy)?, run(&Policy::new("mean"))?);
    if let Some(fault) = tried.fault {
        return Err(format!("the policy failed on seeded gradients: {fault}"));
    }
    judge(&parameters, &tried.summed, &exact.summed)?;
    Ok(Some(Trial {
        ranks,
        steps: STEPS,
        parameters: parameters.len(),
        bytes_sent: tried.bytes_sent,
        bytes_sent_under_mean: exact.bytes_sent,
        last_step_error: error(&tried.last, &exact.last),
        summed_error: error(&tried.summed, &exact.summed),
    }))
}

fn values_of(parameter: &Parameter) -> usize {
    parameter.shape.iter().fold(1, |values, &length| length.saturating_mul(values))
}

fn some_of(model: &[Parameter]) -> Vec<&Parameter> {
    let mut room = MOST_VALUES;
    let fits = |parameter: &&Parameter| room.checked_sub(values_of(parameter)).map(|rest| room = rest).is_some();
    model
        .iter()
        .filter(|parameter| parameter.layout == Layout::Dense && values_of(parameter) > 0)
        .filter(fits)
        .collect()
}

/// A part that all ranks and steps share, which is one outer product, and as much noise.
fn gradient(parameter: &Parameter, number: usize, rank: usize, step: u64) -> Vec<f32> {
    let noise = |seed, length| {
        let mut values = vec![0.0; length];
        fill_with_noise(mix(number as u64, seed), &mut values);
        values
    };
    let (values, rows) = (values_of(parameter), parameter.shape.first().copied().unwrap_or(1));
    let (left, right) = (noise(0, rows), noise(1, values / rows));
    let shared = left.iter().flat_map(|left| right.iter().map(move |right| left * right));
    shared.zip(noise(mix(rank as u64, step), values)).map(|(shared, own)| 0.01 * (shared + own)).collect()
}

fn run(policy: &Policy, parameters: &[&Parameter], ranks: usize) -> Result<Results, Error> {
    let store = Table::default();
    let on_rank = |rank| {
        let group = Group::of_threads(store.clone(), rank, ranks)?;
        let builder = Reducer::builder(&group).bucketing(Policy::new("size-cap")).reduction(policy.clone());
        let declared = parameters.iter().fold(builder, |builder, each| builder.dense::<f32>(&each.name, &each.shape));
        let mut reducer = declared.build()?;
        let results = take_steps(&mut reducer, parameters, rank);
        // Kept until all have ended: a process's locks go with the first channel to close, and the others would look dead.
        Ok((results, reducer, group))
    };
    let mut ended = thread::scope(|scope| {
        let threads: Vec<_> = (0..ranks).map(|rank| scope.spawn(move || on_rank(rank))).collect();
        let joined =
            threads.into_iter().map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        joined.collect::<Result<Vec<_>, Error>>()
    })?;
    ended.swap_remove(0).0
}

fn take_steps(reducer: &mut Reducer, parameters: &[&Parameter], rank: usize) -> Result<Results, Error> {
    let (sender, faults) = mpsc::channel();
    reducer.monitor().listen(move |event, _| {
        if let Event::Fault(fault) = event {
            _ = sender.send(fault.error.clone());
        }
    });
    let mut summed: Vec<_> = parameters.iter().map(|each| vec![0.0; values_of(each)]).collect();
    let mut last = Vec::new();
    for number in 0..STEPS {
        last = parameters.iter().enumerate().map(|(at, each)| gradient(each, at, rank, number)).collect();
        let mut step = reducer.step()?;
        parameters.iter().zip(&mut last).rev().try_for_each(|(each, gradient)| step.dense(&each.name, gradient))?;
        step.finish()?;
        summed.iter_mut().flatten().zip(last.iter().flatten()).for_each(|(sum, value)| *sum += value);
    }
    let steps = reducer.monitor().steps(1);
    let bytes_sent = steps.iter().flat_map(|step| &step.ranks[rank].buckets).map(|bucket| bucket.bytes_sent).sum();
    Ok(Results { last, summed, bytes_sent, fault: faults.try_recv().ok() })
}

/// A compressor may starve a small parameter for a few steps, so it takes most of the values to fail.
fn judge(parameters: &[&Parameter], tried: &[Vec<f32>], exact: &[Vec<f32>]) -> Result<(), String> {
    if let Some(at) = tried.iter().position(|values| !values.iter().all(|value| value.is_finite())) {
        return Err(format!("the policy turns finite gradients of {} into NaN or infinity", parameters[at].name));
    }
    let all: usize = exact.iter().map(Vec::len).sum();
    let agreement =
        |at: usize| tried[at].iter().zip(&exact[at]).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>();
    let useless: Vec<_> = (0..parameters.len()).filter(|&at| agreement(at) <= 0.0).collect();
    let is_most = 2 * useless.iter().map(|&at| exact[at].len()).sum::<usize>() > all;
    let Some(&at) = useless.iter().max_by_key(|&&at| exact[at].len()).filter(|_| is_most) else { return Ok(()) };
    let cause =
        if tried[at].iter().all(|&value| value == 0.0) { "is all zeros" } else { "points against the true mean" };
    Err(format!("the policy cannot train a model: over {STEPS} steps, its result for {} {cause}", parameters[at].name))
}

fn error(tried: &[Vec<f32>], exact: &[Vec<f32>]) -> f64 {
    let pairs = || tried.iter().flatten().zip(exact.iter().flatten()).map(|(&a, &b)| (f64::from(a), f64::from(b)));
    (pairs().map(|(a, b)| (a - b).powi(2)).sum::<f64>() / pairs().map(|(_, b)| b * b).sum::<f64>()).sqrt()
}
