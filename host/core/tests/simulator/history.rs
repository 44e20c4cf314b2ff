//! Random jobs, and what each of their batches must come to.
//!
//! A gradient is a random 64-bit number, and sums wrap. So a result is right only if it counts each gradient once.

use bucketline_core::{DType, Device, Job, Layout, Parameter};

use crate::random::Random;

pub type Gradient = Option<(Layout, u64)>;

/// What backward does next.
#[derive(Clone, Copy, Debug)]
pub enum Move {
    Add {
        parameter: usize,
        layout: Layout,
        value: u64,
    },
    /// One of its own on the device, as `SyncBatchNorm` makes.
    Collective,
}

/// One rank's part in a batch.
#[derive(Clone, Debug)]
pub enum Turn {
    /// `local` comes under `no_sync`.
    Trains {
        weight: f64,
        local: Vec<Move>,
        backward: Vec<Move>,
    },
    Raises {
        backward: Vec<Move>,
        then_skips: bool,
    },
    Skips,
    Joined,
}

#[derive(Debug)]
pub struct Batch {
    pub turns: Vec<Turn>,
    pub sets_policy: bool,
    /// Somebody asks rank 0 for a swap.
    pub proposes_swap: bool,
    pub guest_fails: bool,
}

pub struct History {
    /// Rank 0's.
    pub job: Job,
    pub parameters: Vec<Parameter>,
    /// The batch from which a hook does the reducing.
    pub hooked_from: usize,
    pub communicates: bool,
    pub batches: Vec<Batch>,
}

pub fn add(gradient: &mut Gradient, layout: Layout, value: u64) {
    *gradient =
        Some(gradient.map_or((layout, value), |(before, total)| (before.max(layout), total.wrapping_add(value))));
}

impl History {
    pub fn random(random: &mut Random) -> Self {
        let ranks = if random.one_in(20) { 9 + random.below(56) } else { 2 + random.below(7) };
        let devices =
            random.pick(&[&[Device::Cpu][..], &[Device::Cpu], &[Device::Cuda(0)], &[Device::Cpu, Device::Cuda(0)]]);
        let parameter = |at: usize| Parameter {
            name: at.to_string(),
            shape: vec![random.pick(&[4, 20_000])],
            dtype: random.pick(&[DType::F32, DType::F32, DType::F16]),
            device: random.pick(devices),
            layout: if random.one_in(5) { Layout::Sparse } else { Layout::Dense },
            trainable: true,
        };
        let parameters: Vec<_> = (0..8).map(parameter).take(1 + ranks * 5 % 8).collect();
        let (in_place, hosts) = (random.one_in(5), random.pick(&[1, 1, 2]));
        let has_device = parameters.iter().any(|parameter| parameter.device != Device::Cpu);
        let job = Job { rank: 0, ranks, hosts, in_place, in_place_on_devices: in_place && has_device, may_skip: true };
        let (hooked_from, communicates) = (random.below(60), has_device && random.one_in(4));
        let mut history = Self { job, parameters, hooked_from, communicates, batches: Vec::new() };
        let joins: Vec<_> =
            (0..ranks).map(|rank| if rank > 0 && random.one_in(4) { random.below(12) } else { 12 }).collect();
        history.batches = (0..4 + random.below(8)).map(|number| history.batch(number, &joins, random)).collect();
        history
    }

    /// Each rank runs out of input at the batch that `joins` gives.
    fn batch(&self, number: usize, joins: &[usize], random: &mut Random) -> Batch {
        // How rare each oddity is on one rank, so that large jobs have ordinary batches too.
        let rarity = random.pick(&[3, 10, 1000]) * self.job.ranks;
        let is_unused: Vec<bool> = self.parameters.iter().map(|_| random.one_in(6)).collect();
        let turn = |&joins_at: &usize| {
            let backward = self.backward(&is_unused, rarity, random);
            let weight: f64 = if random.one_in(rarity) { random.pick(&[0.0, 0.5, 300.0]) } else { 1.0 };
            // A backward with collectives needs every rank in every batch.
            if self.communicates {
                Turn::Trains { weight: weight.max(0.5), local: Vec::new(), backward }
            } else if number >= joins_at {
                Turn::Joined
            } else if random.one_in(rarity) {
                Turn::Skips
            } else if random.one_in(rarity) {
                let done = random.below(backward.len() + 1);
                Turn::Raises { backward: backward[..done].to_vec(), then_skips: !random.one_in(3) }
            } else {
                let local = if random.one_in(6) { self.backward(&[], rarity, random) } else { Vec::new() };
                Turn::Trains { weight, local, backward }
            }
        };
        let turns = joins.iter().map(turn).collect();
        Batch { turns, sets_policy: random.one_in(8), proposes_swap: random.one_in(4), guest_fails: random.one_in(6) }
    }

    fn backward(&self, is_unused: &[bool], rarity: usize, random: &mut Random) -> Vec<Move> {
        let mut moves = Vec::new();
        for (parameter, declared) in self.parameters.iter().enumerate().rev() {
            moves.extend((self.communicates && parameter % 2 == 0).then_some(Move::Collective));
            let is_late = !self.communicates && random.one_in(rarity);
            let is_left_out = is_unused.get(parameter) == Some(&true) || random.one_in(rarity);
            for _ in 0..usize::from(!is_left_out) + usize::from(is_late) {
                let layout = if random.one_in(2 * rarity) {
                    random.pick(&[Layout::Dense, Layout::Sparse])
                } else {
                    declared.layout
                };
                moves.push(Move::Add { parameter, layout, value: random.next() });
            }
        }
        if !self.communicates && random.one_in(3) {
            random.shuffle(&mut moves);
        }
        moves
    }
}

impl Batch {
    /// Whether a backward raises that the ranks cannot make up for.
    pub fn is_abandoned(&self, job: Job) -> bool {
        self.turns.iter().any(|turn| matches!(turn, Turn::Raises { then_skips, .. } if !then_skips || job.in_place))
    }

    /// Each parameter's total over the ranks that count.
    pub fn expected(&self, parameters: usize) -> Vec<Option<u64>> {
        let mut totals = vec![None; parameters];
        for turn in &self.turns {
            let Turn::Trains { weight: 0.1.., local, backward } = turn else { continue };
            for each in local.iter().chain(backward) {
                if let Move::Add { parameter, layout, value } = *each {
                    add(&mut totals[parameter], layout, value);
                }
            }
        }
        totals.into_iter().map(|total| total.map(|(_, value)| value)).collect()
    }
}
