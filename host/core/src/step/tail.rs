//! The part of a step after its close, in which what no bucket could carry is reduced from the trainer's gradients.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::actions::{Action, HookBucket, TailBucket};
use super::hooks::factor_for_hook;
use super::options::StepOptions;
use crate::plan::{Bucket, Launch, Plan};
use crate::{DenseSum, Layout, Parameter, Shares, Waiting};

pub struct Tail {
    pub options: StepOptions,
    pub shares: Shares,
    /// The plan that the step's timings belong to.
    pub plan_version: u64,
    /// What the ranks take up when the step has ended.
    pub waiting: Option<Waiting>,
    /// Parameters still to be reduced.
    pub leftovers: BTreeSet<usize>,
    /// Those that only need what the other ranks hold, since some rank has dropped its copy.
    pub dropped: BTreeSet<usize>,
    /// Those of the leftovers that some rank has a new gradient for, in order, each with its layout.
    pub used: Vec<(usize, Layout)>,
    /// By their index, the buckets that the hook has had during backward, where the result holds.
    pub started: Vec<Option<Arc<Bucket>>>,
    /// Whether no bucket has run before it.
    pub is_whole_step: bool,
}

impl Tail {
    /// `touched` marks the parameters with a new gradient on this rank.
    pub fn survey(&self, touched: &[bool]) -> Action {
        Action::Survey(self.leftovers.iter().map(|&at| (at, touched[at] || self.dropped.contains(&at))).collect())
    }

    /// Takes in what each rank holds. A parameter is dense if any rank's gradient is.
    pub fn note_survey(&mut self, all: &[Vec<Option<(bool, Layout)>>]) {
        let settle = |(at, parameter): (usize, usize)| {
            let held = || all.iter().filter_map(|of_rank| *of_rank.get(at)?);
            held().any(|(is_new, _)| is_new).then_some((parameter, held().map(|(_, layout)| layout).max()?))
        };
        self.used = std::mem::take(&mut self.leftovers).into_iter().enumerate().filter_map(settle).collect();
    }

    /// The used parameters, which are all in `plan`, each by the recipe of its bucket.
    pub fn buckets(&self, plan: &Plan, parameters: &[Parameter], ranks: usize) -> Vec<TailBucket> {
        let mut buckets = Vec::new();
        for (index, planned) in plan.buckets.iter().enumerate() {
            for layout in [Layout::Dense, Layout::Sparse] {
                let mut group = planned.parameters();
                group.retain(|&parameter| self.used.binary_search(&(parameter, layout)).is_ok());
                if (group.len(), layout) == (planned.members.len(), planned.layout) {
                    buckets.push(self.bucket(Arc::clone(planned), Some(index), ranks));
                } else if !group.is_empty() {
                    let recipe = if layout == planned.layout { planned.recipe } else { planned.recipe.lossless() };
                    buckets.push(self.bucket(
                        Bucket::new("tail", &group, layout, recipe, parameters).into(),
                        None,
                        ranks,
                    ));
                }
            }
        }
        buckets
    }

    fn bucket(&self, bucket: Arc<Bucket>, index: Option<usize>, ranks: usize) -> TailBucket {
        let unit = self.shares.greatest;
        let sum = DenseSum::ahead(&bucket, ranks, self.options.weight() / unit, false);
        let ahead = (bucket.launch == Launch::Ahead).then(|| (sum, sum.after(bucket.recipe, self.shares, unit)));
        TailBucket { bucket, index, ahead }
    }

    /// Every bucket of `plan`, a sparse one table by table.
    pub fn hook_buckets(&self, plan: &Plan, ranks: usize) -> Vec<HookBucket> {
        let factor = factor_for_hook(self.shares, self.options.weight(), ranks);
        let is_used = |parameter| self.used.binary_search_by_key(&parameter, |&(used, _)| used).is_ok();
        let mut buckets = Vec::new();
        for (planned, bucket) in plan.buckets.iter().enumerate() {
            let (members, layout) = (&bucket.members, bucket.layout);
            for part in members.chunks(if layout == Layout::Dense { members.len() } else { 1 }) {
                let members = part.iter().map(|member| (member.parameter, is_used(member.parameter))).collect();
                let (index, is_last, is_started) = (buckets.len(), false, false);
                buckets.push(HookBucket { planned, index, is_last, is_started, layout, members, factor });
            }
        }
        if let Some((last, others)) = buckets.split_last_mut() {
            last.is_last = true;
            for (bucket, started) in others.iter_mut().zip(&self.started) {
                let now = (bucket.layout, plan.buckets[bucket.planned].parameters());
                bucket.is_started = started.as_ref().is_some_and(|then| (then.layout, then.parameters()) == now);
            }
        }
        buckets
    }
}
