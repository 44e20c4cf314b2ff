//! Compares the ranks' weights, a slice in each step.
//!
//! A device's sketches come a step or more late, and the host must not wait for them. So each rank sends what it has
//! with the close, and a step's weights are judged once every rank's are in.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fmt;
use std::sync::Arc;

use bucketline_core::name_ranks;
use bucketline_cuda::Gpu;
use serde::{Deserialize, Serialize};

use super::sample::{Digest, Moment, Sample, Weights};
use super::schedule::{Block, Part, Schedule};
use crate::Parameter;
use crate::sparse::SparseTensor;

/// With an optimizer for each parameter, sampling after every one would cost too much.
const MOST_OPTIMIZERS: u32 = 4;
/// How many tables have a row of their last gradient compared, and how much of that row.
const RECENT_TABLES: usize = 4;
const RECENT_VALUES: usize = 256;
/// A host is never this many steps ahead of its device.
const MOST_WAITING: usize = 64;

/// What one rank says of its weights at a close.
#[derive(Default, Serialize, Deserialize)]
pub struct Samples {
    /// Those that are complete and have not been sent.
    complete: Vec<Sampled>,
    /// Whether this step's blocks can be judged, so that the next step takes others.
    is_turn_over: bool,
}

/// One rank's weights before one step.
#[derive(Clone, Serialize, Deserialize)]
struct Sampled {
    step: u64,
    /// Whether an optimizer has made a step since the last backward.
    follows_optimizer: bool,
    /// Empty if the rank has not shown its weights, as when it has run out of input.
    before_forward: Vec<Digest>,
    /// The same blocks' sums, unless they are equal to those.
    after_optimizer: Option<Vec<f64>>,
}

/// Weights that differ between ranks.
#[derive(Debug)]
pub struct Divergence {
    step: u64,
    parameter: String,
    ranks: Vec<usize>,
    /// The rank that they are compared with, unless most ranks agree.
    reference: Option<usize>,
    last_equal: Option<u64>,
}

#[derive(Default)]
struct Taking {
    step: u64,
    optimizers: u32,
    after_optimizer: Option<Sample>,
    has_begun: bool,
    before_forward: Option<Sample>,
}

/// The last steps before which a part was the same to the bit, and the same but for rounding.
#[derive(Clone, Copy, Default)]
struct History {
    exact: u64,
    equal: Option<u64>,
}

#[derive(Default)]
pub struct Replicas {
    trained: Vec<usize>,
    schedule: Schedule,
    turn: u64,
    has_optimizer: bool,
    blocks: Vec<Block>,
    taking: Taking,
    unread: VecDeque<Taking>,
    waiting: BTreeMap<u64, Vec<Option<Sampled>>>,
    histories: HashMap<Part, History>,
}

impl Replicas {
    /// `trained` are the parameters that have had a gradient, in order. Others may differ on purpose.
    pub fn follow(&mut self, trained: Vec<usize>, parameters: &[Parameter]) {
        if trained != self.trained {
            (self.schedule, self.trained) = (Schedule::new(&trained, parameters), trained);
            self.histories.clear();
        }
    }

    /// Chooses the blocks for `step`, given the sparse results of the one before.
    pub fn prepare<'a>(
        &mut self,
        step: u64,
        tables: impl Iterator<Item = (usize, &'a SparseTensor)>,
        parameters: &[Parameter],
    ) {
        let recent_row = |(parameter, table): (usize, &SparseTensor)| {
            let width: usize = parameters[parameter].shape.iter().skip(1).product();
            let indices: &[i64] = bytemuck::try_cast_slice(&table.indices).ok().filter(|_| table.sparse_dims == 1)?;
            let start = *indices.get((step as usize).checked_rem(table.count)?)? as usize * width;
            Some(Block { parameter, elements: start..start + width.min(RECENT_VALUES), part: Part::RecentRows })
        };
        self.blocks = self.schedule.blocks(self.turn);
        self.blocks.extend(tables.filter_map(recent_row).take(RECENT_TABLES));
        self.taking = Taking { step, ..Taking::default() };
    }

    /// The parameter of each block that is wanted at this `moment`.
    pub fn wanted(&mut self, moment: Moment) -> Vec<usize> {
        let taking = &mut self.taking;
        if taking.has_begun {
            return Vec::new();
        }
        if moment == Moment::BeforeForward {
            taking.has_begun = true;
        } else {
            self.has_optimizer = true;
            (taking.optimizers, taking.after_optimizer) = (taking.optimizers.saturating_add(1), None);
            if taking.optimizers > MOST_OPTIMIZERS {
                return Vec::new();
            }
        }
        self.blocks.iter().map(|block| block.parameter).collect()
    }

    pub fn sample(
        &mut self,
        moment: Moment,
        weights: &[Option<Weights<'_>>],
        parameters: &[Parameter],
        gpus: &[Arc<Gpu>],
    ) {
        let sample = Sample::take(&self.blocks, weights, parameters, gpus);
        match moment {
            Moment::AfterOptimizer => self.taking.after_optimizer = sample,
            Moment::BeforeForward => self.taking.before_forward = sample,
        }
    }

    /// Ends the sampling for `step`.
    pub fn report(&mut self, step: u64) -> Samples {
        let taken = std::mem::replace(&mut self.taking, Taking { has_begun: true, ..Taking::default() });
        // After a step that failed, the ranks may hold blocks of different steps.
        let taken = if taken.step == step { taken } else { Taking { step, ..Taking::default() } };
        let is_turn_over = taken.before_forward.is_some() && (taken.optimizers > 0 || !self.has_optimizer);
        self.unread.push_back(taken);
        let is_done =
            |taking: &mut Taking| taking.before_forward.iter().chain(&taking.after_optimizer).all(Sample::is_done);
        let complete = std::iter::from_fn(|| self.unread.pop_front_if(is_done)).map(Taking::read).collect();
        Samples { complete, is_turn_over }
    }

    /// Takes in each rank's report, and judges the steps that are complete with them.
    pub fn judge<'a>(
        &mut self,
        reports: impl ExactSizeIterator<Item = &'a Samples> + Clone,
        parameters: &[Parameter],
        has_optimizer: impl Fn() -> bool,
    ) -> Result<(), Divergence> {
        self.turn += u64::from(reports.clone().any(|report| report.is_turn_over));
        let size = reports.len();
        for (rank, sampled) in
            reports.enumerate().flat_map(|(rank, all)| all.complete.iter().map(move |one| (rank, one)))
        {
            self.waiting.entry(sampled.step).or_insert_with(|| vec![None; size])[rank] = Some(sampled.clone());
        }
        let complete: Vec<_> = self.waiting.extract_if(.., |_, ranks| ranks.iter().all(Option::is_some)).collect();
        while self.waiting.len() > MOST_WAITING {
            self.waiting.pop_first();
        }
        for (step, ranks) in complete {
            let Err(divergence) = self.judge_step(step, &ranks, parameters) else { continue };
            // Where an optimizer has let its turn pass, one moment alone may show weights that are only moved aside.
            if !ranks.iter().flatten().any(|sampled| sampled.follows_optimizer) {
                self.has_optimizer = self.has_optimizer || has_optimizer();
                if self.has_optimizer {
                    continue;
                }
            }
            return Err(divergence);
        }
        Ok(())
    }

    fn judge_step(&mut self, step: u64, ranks: &[Option<Sampled>], parameters: &[Parameter]) -> Result<(), Divergence> {
        let shown = ranks.iter().enumerate().filter_map(|(rank, sampled)| Some((rank, sampled.as_ref()?)));
        let shown: Vec<_> = shown.filter(|(_, sampled)| !sampled.before_forward.is_empty()).collect();
        let Some((_, first)) = shown.first().filter(|_| shown.len() > 1) else { return Ok(()) };
        let blocks_of =
            |sampled: &Sampled| sampled.before_forward.iter().map(|each| each.parameter).collect::<Vec<_>>();
        if shown.iter().any(|(_, sampled)| blocks_of(sampled) != blocks_of(first)) {
            return Ok(());
        }
        let mut are_exact = HashMap::new();
        for (at, &Digest { parameter, part, .. }) in first.before_forward.iter().enumerate() {
            let sum_at = |sampled: &Sampled| sampled.before_forward[at].sum;
            let is_exact = shown.iter().all(|(_, sampled)| sum_at(sampled).to_bits() == sum_at(first).to_bits());
            *are_exact.entry(part).or_insert(true) &= is_exact;
            if is_exact {
                continue;
            }
            // Errors of rounding add up as a random walk does.
            let history = self.histories.get(&part).copied().unwrap_or_default();
            let rounding =
                shown.iter().map(|(_, sampled)| sampled.before_forward[at].rounding).fold(f32::INFINITY, f32::min);
            let tolerance = f64::from(rounding) * (step.saturating_sub(history.exact) as f64).sqrt();
            let earlier = |sampled: &Sampled| sampled.after_optimizer.as_ref().and_then(|sums| sums.get(at).copied());
            let now = shown.iter().map(|&(rank, sampled)| (rank, sum_at(sampled)));
            let before = shown.iter().map(|&(rank, sampled)| (rank, earlier(sampled).unwrap_or(sum_at(sampled))));
            if let (Some((reference, ranks)), Some(_)) = (outliers(now, tolerance), outliers(before, tolerance)) {
                let parameter = parameters.get(parameter).map_or(String::new(), |parameter| parameter.name.clone());
                let reference = (2 * ranks.len() >= shown.len()).then_some(reference);
                return Err(Divergence { step, parameter, ranks, reference, last_equal: history.equal });
            }
        }
        // Other rows are compared each time, so those have no history.
        for (part, is_exact) in are_exact.into_iter().filter(|(part, _)| *part != Part::RecentRows) {
            let history = self.histories.entry(part).or_default();
            *history = History { exact: if is_exact { step } else { history.exact }, equal: Some(step) };
        }
        Ok(())
    }
}

/// The rank with the middle sum, and the ranks whose sums are beyond `tolerance` from that, if there are any.
fn outliers(sums: impl Iterator<Item = (usize, f64)>, tolerance: f64) -> Option<(usize, Vec<usize>)> {
    let mut sums: Vec<_> = sums.collect();
    if sums.len() > 2 {
        sums.sort_by(|a, b| a.1.total_cmp(&b.1));
    }
    let (reference, middle) = sums[(sums.len() - 1) / 2];
    let is_near = |sum: f64| if middle.is_finite() { (sum - middle).abs() <= tolerance } else { !sum.is_finite() };
    let mut ranks: Vec<usize> = sums.iter().filter(|(_, sum)| !is_near(*sum)).map(|&(rank, _)| rank).collect();
    ranks.sort_unstable();
    (!ranks.is_empty()).then_some((reference, ranks))
}

impl Taking {
    fn read(self) -> Sampled {
        let before_forward = self.before_forward.map(|sample| sample.digests()).unwrap_or_default();
        let sums = |digests: &[Digest]| digests.iter().map(|digest| digest.sum).collect::<Vec<_>>();
        let after_optimizer = self.after_optimizer.map(|sample| sums(&sample.digests()));
        let after_optimizer = after_optimizer
            .filter(|earlier| earlier.len() == before_forward.len() && *earlier != sums(&before_forward));
        Sampled { step: self.step, follows_optimizer: self.optimizers > 0, before_forward, after_optimizer }
    }
}

impl fmt::Display for Divergence {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { step, parameter, ranks, reference, last_equal } = self;
        let others = reference.map_or("the other ranks".into(), |rank| format!("rank {rank}"));
        let since = last_equal
            .map_or("had not been compared since the model was wrapped, before step 0".into(), |step| {
                format!("were last found equal before step {step}")
            });
        write!(
            formatter,
            "the replicas differ: before step {step}, {parameter} was not the same on {} as on {others}. Those weights \
             {since}. Likely causes are another learning rate or optimizer state on some rank, as after join; an \
             optimizer step that some ranks skipped; clipping or scaling by a value of a rank's own; or a weight that was \
             written or loaded on some ranks only. If the ranks are meant to differ, pass check_replicas=False or set \
             BUCKETLINE_CHECK_REPLICAS=0.",
            name_ranks(ranks)
        )
    }
}
