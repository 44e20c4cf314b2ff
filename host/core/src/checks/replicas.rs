//! Compares the ranks' weights, a slice in each step.
//!
//! A device's sketches come a step or more late, and the host must not wait for them. So each rank sends what it has
//! with the close, and a step's weights are judged once every rank's are in.

use std::collections::{BTreeMap, HashMap};
use std::fmt;

use serde::{Deserialize, Serialize};

use super::schedule::{Block, Part, Schedule};
use crate::plan::Plan;
use crate::{Incident, IncidentKind, Parameter, name_ranks};

/// A host is never this many steps ahead of its device. What is older has lost a part to a step that failed.
pub const MOST_STEPS_AHEAD: usize = 64;

/// Weights that differ in this many steps, with no optimizer's step between, are not merely moved aside.
const MOST_STEPS_ASIDE: usize = 256;

/// What is sent of a block.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Digest {
    /// The block's parameter.
    pub parameter: usize,
    /// The blocks that it is compared with.
    pub part: Part,
    /// Its sketch.
    pub sum: f64,
    /// How much one step's rounding can change `sum`.
    pub rounding: f32,
}

/// What one rank says of its weights at a close.
#[derive(Default, Serialize, Deserialize)]
pub struct Samples {
    /// Those that are complete and have not been sent.
    pub complete: Vec<Sampled>,
    /// Whether this step's blocks can be judged, so that the next step takes others.
    pub is_turn_over: bool,
}

/// One rank's weights before one step.
#[derive(Clone, Serialize, Deserialize)]
pub struct Sampled {
    /// The step.
    pub step: u64,
    /// Whether an optimizer has made a step since the last backward.
    pub follows_optimizer: bool,
    /// Empty if the rank has not shown its weights, as when it has run out of input.
    pub before_forward: Vec<Digest>,
    /// The same blocks' sums, unless they are equal to those.
    pub after_optimizer: Option<Vec<f64>>,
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

/// The last steps before which a part was the same to the bit, and the same but for rounding.
#[derive(Clone, Copy, Default)]
struct History {
    exact: u64,
    equal: Option<u64>,
}

/// Chooses what the ranks compare, and judges it.
#[derive(Default)]
pub struct Replicas {
    /// Whether the trainer is known to have an optimizer that shows its steps.
    pub has_optimizer: bool,
    trained: Vec<usize>,
    schedule: Schedule,
    turn: u64,
    /// Those in which the weights differed, since an optimizer's last step.
    steps_aside: usize,
    waiting: BTreeMap<u64, Vec<Option<Sampled>>>,
    histories: HashMap<Part, History>,
}

impl Replicas {
    /// Only the parameters in `plan` are compared. The others have had no gradient, and may differ on purpose.
    pub fn follow(&mut self, plan: &Plan, parameters: &[Parameter]) {
        let trained: Vec<usize> = (0..parameters.len()).filter(|&at| plan.place_of(at).is_some()).collect();
        if trained != self.trained {
            (self.schedule, self.trained) = (Schedule::new(&trained, parameters), trained);
            self.histories.clear();
        }
    }

    /// Those of the next step.
    pub fn blocks(&self) -> Vec<Block> {
        self.schedule.blocks(self.turn)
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
        while self.waiting.len() > MOST_STEPS_AHEAD {
            self.waiting.pop_first();
        }
        for (step, ranks) in complete {
            let follows_optimizer = ranks.iter().flatten().any(|sampled| sampled.follows_optimizer);
            if follows_optimizer {
                self.steps_aside = 0;
            }
            let Err(divergence) = self.judge_step(step, &ranks, parameters) else { continue };
            // Where an optimizer has let its turn pass, one moment alone may show weights that are only moved aside.
            if !follows_optimizer && self.steps_aside < MOST_STEPS_ASIDE {
                self.steps_aside += 1;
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

impl Divergence {
    /// For those who watch the job.
    pub fn incident(&self) -> Incident {
        let (rank, parameter) = (self.ranks.first().copied(), self.parameter.clone());
        Incident { kind: IncidentKind::ReplicasDiffer, step: self.step, rank, parameter }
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
