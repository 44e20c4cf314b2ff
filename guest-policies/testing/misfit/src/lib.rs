//! A policy that misbehaves on request, for tests of the host.

use std::hint::black_box;

use bucketline_policy::{Bucketing, Model, Plan, export_bucketing, log};
use schemars::JsonSchema;
use serde::Deserialize;

/// Misbehaves as told. Otherwise it plans a bucket for each parameter.
#[derive(Deserialize, JsonSchema)]
struct Misfit {
    /// What it does.
    behaviour: Behaviour,
    /// The one call to an instance in which it does so: 1 is the first plan, 0 the config. By default, every plan.
    on_call: Option<u32>,
    /// The steps after which it asks to be called again.
    again_after: Option<u32>,
    #[serde(skip)]
    calls: u32,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
enum Behaviour {
    Trap,
    Loop,
    EatMemory,
    OverflowStack,
    Refuse,
    RefuseAtLength,
    FloodLog,
    FloodPlan,
    FloodEmptyBuckets,
    FloodHostCalls,
    HugeBucket,
    AskOutOfRange,
    AskForAnUntimedBucket,
    Drop,
    Repeat,
    OutOfRange,
    OneBucket,
    /// One bucket if the timed steps had several.
    Alternate,
    ReportFacts,
    ReportTimings,
    ReportFloats,
}

impl Bucketing for Misfit {
    fn start(&mut self) -> Result<(), String> {
        if self.on_call == Some(0) { misbehave_alone(self.behaviour) } else { Ok(()) }
    }

    fn plan(&mut self, model: &Model, plan: &mut Plan) -> Result<(), String> {
        self.calls += 1;
        let mut buckets: Vec<Vec<u32>> = model.parameters().map(|parameter| vec![parameter.position()]).collect();
        if self.on_call.is_none_or(|call| call == self.calls) {
            match self.behaviour {
                Behaviour::FloodPlan => forever(|| plan.add_bucket(&[0; 100])),
                Behaviour::FloodEmptyBuckets => forever(|| plan.add_bucket(&[])),
                Behaviour::FloodHostCalls => forever(|| _ = model.ranks()),
                Behaviour::HugeBucket => buckets.push(vec![0; 16 << 20]),
                Behaviour::AskOutOfRange => _ = model.parameter(buckets.len() as u32).name(),
                Behaviour::AskForAnUntimedBucket => model.timed_steps().for_each(|step| _ = step.ready_us(u32::MAX)),
                Behaviour::Drop => _ = buckets.pop(),
                Behaviour::Repeat => buckets.push(vec![0]),
                Behaviour::OutOfRange => buckets.push(vec![buckets.len() as u32]),
                Behaviour::OneBucket => buckets = vec![buckets.concat()],
                Behaviour::Alternate if model.parameters().any(|parameter| parameter.bucket() > Some(0)) => {
                    buckets = vec![buckets.concat()];
                }
                Behaviour::Alternate => {}
                Behaviour::ReportFacts => return Err(facts(model)),
                Behaviour::ReportTimings => return Err(timings(model)),
                other => misbehave_alone(other)?,
            }
        }
        buckets.iter().for_each(|bucket| plan.add_bucket(bucket));
        self.again_after.into_iter().for_each(|steps| plan.call_again_after(steps));
        Ok(())
    }
}

/// The behaviours that need neither a model nor a plan.
fn misbehave_alone(behaviour: Behaviour) -> Result<(), String> {
    match behaviour {
        Behaviour::Trap => panic!("told to trap"),
        Behaviour::Loop => forever(|| black_box(())),
        Behaviour::EatMemory => forever(|| _ = black_box(Vec::<u8>::with_capacity(16 << 20).leak())),
        Behaviour::OverflowStack => recurse(),
        Behaviour::Refuse => return Err("told to refuse".into()),
        Behaviour::RefuseAtLength => return Err("€".repeat(100_000)),
        Behaviour::FloodLog => (0..1000).for_each(|line| log::info(&format!("line {line}\n{}", "€".repeat(1000)))),
        Behaviour::ReportFloats => return Err(floats()),
        _ => return Err("`on_call`: this behaviour needs a plan, so give 1 or more".into()),
    }
    Ok(())
}

fn forever(mut action: impl FnMut()) -> ! {
    loop {
        action();
    }
}

/// Keeps nothing in linear memory, so that the host's stack is the one that runs out.
#[inline(never)]
#[expect(unconditional_recursion)]
fn recurse() {
    recurse();
    log::debug("returned");
}

fn facts(model: &Model) -> String {
    let mut report = format!("{} ranks on {} hosts", model.ranks(), model.hosts());
    for parameter in model.parameters() {
        report += &format!(
            "; {} {:?} {} {} bytes={} sparse={} kind={} arrival={:?}",
            parameter.name(),
            parameter.shape(),
            parameter.element_type(),
            parameter.device(),
            parameter.bytes(),
            parameter.is_sparse(),
            parameter.kind(),
            parameter.arrival_us(),
        );
    }
    report
}

fn timings(model: &Model) -> String {
    let mut report = String::new();
    for parameter in model.parameters() {
        report += &format!("usage={:?} bucket={:?}; ", parameter.usage(), parameter.bucket());
    }
    for step in model.timed_steps() {
        let first_bucket = [step.ready_us(0), step.transfer_us(0), step.bytes_sent(0)];
        report += &format!("{}+{} {first_bucket:?}; ", step.backward_us(), step.exposed_us());
    }
    report
}

/// The bits of two results that depend on the processor unless the host sees to it.
fn floats() -> String {
    let subnormal = black_box(f32::MIN_POSITIVE) / black_box(2.0);
    let nan = black_box(0.0_f32) / black_box(0.0);
    format!("subnormal={:08x} nan={:08x}", subnormal.to_bits(), nan.to_bits())
}

export_bucketing!(Misfit);
