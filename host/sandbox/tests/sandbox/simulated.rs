//! A job that exists only as numbers, and drives a bucketing policy as the reducer does.

use bucketline_core::{BucketFacts, Bucketing, Device, Layout, ModelFacts, ParameterFacts, StepFacts};
use serde_json::json;

use crate::support::{builtin_plan, load_builtin, model, noise};

type Plan = Vec<Vec<usize>>;

#[derive(Clone, Copy, Debug)]
pub struct Link {
    pub fixed_us: f64,
    pub bytes_a_us: f64,
    /// How much longer backward takes for each microsecond of reduction beside it.
    pub slowdown: f64,
    pub hosts: usize,
}

pub const GIGABIT: Link = Link { fixed_us: 300.0, bytes_a_us: 120.0, slowdown: 0.0, hosts: 2 };
pub const TEN_GIGABIT: Link = Link { fixed_us: 150.0, bytes_a_us: 1200.0, ..GIGABIT };
/// Shared memory, with no core to spare.
pub const BUSY_CORES: Link = Link { fixed_us: 60.0, bytes_a_us: 4000.0, slowdown: 1.5, hosts: 1 };

#[derive(Clone)]
pub struct Layer {
    pub facts: ParameterFacts,
    /// Backward's work before its gradient.
    pub work_us: f64,
    pub is_used: bool,
}

pub struct Job {
    pub layers: Vec<Layer>,
    pub link: Link,
    /// The most that a step's work, and apart from that each transfer, is off, as a share.
    pub jitter: f64,
    pub plan: Plan,
    /// The first step under each plan but the first.
    pub changes: Vec<u64>,
    pub calls: usize,
    policy: Box<dyn Bucketing>,
    seed: u64,
    step: u64,
    timed: Vec<StepFacts>,
    answer: Option<Plan>,
}

impl Job {
    pub fn new(layers: Vec<Layer>, link: Link, jitter: f64, seed: u64) -> Self {
        let mut policy = load_builtin("auto", json!({})).unwrap();
        let plan = policy.plan(&untimed(&layers)).unwrap();
        let (changes, timed) = (Vec::new(), Vec::new());
        Self { layers, link, jitter, plan, changes, calls: 0, policy, seed, step: 1, timed, answer: None }
    }

    pub fn run_until(&mut self, end: u64) -> &mut Self {
        while self.step < end {
            self.timed.push(self.simulate(&self.plan, self.jitter));
            self.step += 1;
            // An answer takes a step to come.
            if let Some(plan) = self.answer.take().filter(|plan| *plan != self.plan) {
                self.plan = plan;
                self.changes.push(self.step);
                self.timed.clear();
            } else if self.policy.again_after().is_some_and(|steps| self.timed.len() >= steps as usize) {
                let facts = self.take_facts();
                self.answer = Some(self.policy.plan(&facts).unwrap());
                self.calls += 1;
            }
        }
        self
    }

    /// Has the policy judge its plan by steps of about `step_us`, a few percent apart, and takes its answer.
    pub fn review(&mut self, step_us: u64) -> &Plan {
        let step = self.simulate(&self.plan, 0.0);
        let lasting = |percent| StepFacts { exposed_us: step_us * percent / 100 - step.backward_us, ..step.clone() };
        self.timed = [100, 96, 98, 100, 102, 104].map(lasting).into();
        let facts = self.take_facts();
        self.plan = self.policy.plan(&facts).unwrap();
        &self.plan
    }

    /// A step's time under its plan, over that under `plan`, without noise.
    pub fn ratio_to(&self, plan: &Plan) -> f64 {
        let [own, other] = [&self.plan, plan].map(|plan| self.simulate(plan, 0.0));
        (own.backward_us + own.exposed_us) as f64 / (other.backward_us + other.exposed_us) as f64
    }

    pub fn ratio_to_the_best_cap(&self) -> f64 {
        let plan = |cap| builtin_plan("size-cap", json!({ "cap_mb": cap }), &untimed(&self.layers));
        [0.25, 1.0, 2.0, 5.0, 10.0, 25.0, 1e4].map(|cap| self.ratio_to(&plan(cap))).into_iter().fold(0.0, f64::max)
    }

    pub fn default_plan(&self) -> Plan {
        builtin_plan("size-cap", json!({}), &untimed(&self.layers))
    }

    fn arrivals_us(&self) -> Vec<f64> {
        let mut now = 0.0;
        let after = |layer: &Layer| {
            now += layer.work_us;
            now
        };
        self.layers.iter().map(after).collect()
    }

    fn simulate(&self, plan: &Plan, jitter: f64) -> StepFacts {
        // The numbers from neighbouring seeds are alike, so the seed is scrambled.
        let scrambled = ((self.seed << 32) + self.step).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let draws = noise(scrambled ^ (scrambled >> 31), plan.len() + 2);
        let off = |draw: usize| 1.0 + jitter * f64::from(draws[draw]);
        // Now and then something else takes the machine.
        let pace = if jitter > 0.0 && draws[plan.len() + 1] > 0.92 { 2.0 } else { off(plan.len()) };
        let arrivals: Vec<f64> = self.arrivals_us().into_iter().map(|us| us * pace).collect();
        let (work_us, mut lost_us, mut free_us) = (arrivals[arrivals.len() - 1], 0.0, 0.0_f64);
        let (mut buckets, mut is_held_up) = (Vec::new(), false);
        for (index, bucket) in plan.iter().enumerate() {
            let arrival = |&at: &usize| if self.layers[at].is_used { arrivals[at] } else { work_us };
            let last_us = bucket.iter().map(arrival).fold(0.0, f64::max);
            let bytes_sent: u64 = bucket.iter().map(|&at| self.layers[at].bytes_sent()).sum();
            let transfer_us = (self.link.fixed_us + bytes_sent as f64 / self.link.bytes_a_us) * off(index);
            let ready_us = last_us + lost_us;
            free_us = free_us.max(ready_us) + transfer_us;
            is_held_up |= last_us >= work_us;
            lost_us += if is_held_up { 0.0 } else { self.link.slowdown * transfer_us };
            buckets.push(BucketFacts { ready_us: ready_us as u64, transfer_us: transfer_us as u64, bytes_sent });
        }
        let backward_us = (work_us + lost_us) as u64;
        StepFacts { backward_us, exposed_us: (free_us as u64).saturating_sub(backward_us), buckets }
    }

    fn take_facts(&mut self) -> ModelFacts {
        let (mut facts, arrivals) = (untimed(&self.layers), self.arrivals_us());
        for (bucket, &at) in
            self.plan.iter().enumerate().flat_map(|(bucket, all)| all.iter().map(move |at| (bucket, at)))
        {
            let facts = &mut facts.parameters[at];
            // A device's work is queued well before it is done.
            let us = if facts.parameter.device == Device::Cpu { arrivals[at] } else { arrivals[at] / 20.0 };
            (facts.arrival_us, facts.bucket) = (Some(us as u64), Some(bucket));
            facts.usage = Some(f32::from(self.layers[at].is_used));
        }
        let mut timed_steps = std::mem::take(&mut self.timed);
        timed_steps.drain(..timed_steps.len().saturating_sub(32));
        ModelFacts { hosts: self.link.hosts, timed_steps, ..facts }
    }
}

impl Layer {
    pub fn new(facts: ParameterFacts, work_us: f64) -> Self {
        Self { facts, work_us, is_used: true }
    }

    /// A step touches a thousandth of a table.
    fn bytes_sent(&self) -> u64 {
        let parameter = &self.facts.parameter;
        u64::from(self.is_used) * parameter.bytes() as u64 / if parameter.layout == Layout::Sparse { 1000 } else { 1 }
    }
}

fn untimed(layers: &[Layer]) -> ModelFacts {
    model(layers.iter().map(|layer| layer.facts.clone()))
}
