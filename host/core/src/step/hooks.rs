//! Which buckets a communication hook is given during backward.
//!
//! A hook's collectives are out of sight, so every rank must call it for the same buckets in the same order, whatever
//! becomes of its backward. The ranks agree on that, and on their weights, as backward begins. The last bucket always
//! waits for the close, which may still add buckets after it.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::actions::HookBucket;
use crate::plan::{Bucket, Plan};
use crate::{Layout, Shares};

/// The buckets at the start of a plan that may go to the hook before the close.
pub struct EarlyHooks {
    plan: Arc<Plan>,
    /// For each of those buckets, the gradients that it lacks.
    missing: Vec<BTreeSet<usize>>,
    started: usize,
    /// Those in which a gradient has changed since the hook got them.
    stale: BTreeSet<usize>,
    /// None until the ranks have agreed.
    factor: Option<f64>,
}

/// What the gradients of a rank with that `weight` are multiplied by, for a mean over all `ranks` to follow the weights.
pub fn factor_for_hook(shares: Shares, weight: f64, ranks: usize) -> f64 {
    let share = if weight > 0.0 { shares.factor(weight) } else { 0.0 };
    share * ranks as f64 / shares.ranks.max(1) as f64
}

impl EarlyHooks {
    /// Nothing if `plan` has no such bucket.
    pub fn of(plan: &Arc<Plan>) -> Option<Self> {
        let early = plan.buckets.split_last()?.1.iter().take_while(|bucket| bucket.layout == Layout::Dense);
        let missing: Vec<_> = early.map(|bucket| bucket.parameters().into_iter().collect()).collect();
        let (plan, stale) = (Arc::clone(plan), BTreeSet::new());
        (!missing.is_empty()).then_some(Self { plan, missing, started: 0, stale, factor: None })
    }

    /// Takes each rank's weight, or its refusal.
    pub fn agree(self, weights: &[Option<f64>], rank: usize) -> Option<Self> {
        let all: Vec<f64> = weights.iter().copied().collect::<Option<_>>()?;
        let factor = factor_for_hook(Shares::of(all.iter().copied()), *all.get(rank)?, all.len());
        Some(Self { factor: Some(factor), ..self })
    }

    pub fn is_agreed(&self) -> bool {
        self.factor.is_some()
    }

    /// Whether the next bucket has all of its gradients.
    pub fn is_due(&self) -> bool {
        self.missing.get(self.started).is_some_and(BTreeSet::is_empty)
    }

    /// The gradient of `parameter` has changed. It `is_complete` unless it is expected again.
    pub fn note_arrival(&mut self, parameter: usize, is_complete: bool) {
        let Some((index, _)) = self.plan.place_of(parameter) else { return };
        if index < self.started {
            self.stale.insert(index);
        } else if let Some(missing) = self.missing.get_mut(index).filter(|_| is_complete) {
            missing.remove(&parameter);
        }
    }

    /// The next bucket, full or not, once the ranks have agreed. It holds zeros unless this rank `has_gradients`.
    pub fn start_next(&mut self, has_gradients: bool) -> Option<HookBucket> {
        let (index, factor) = (self.started, self.factor.filter(|_| self.started < self.missing.len())?);
        self.started += 1;
        let members = self.plan.buckets[index].members.iter().map(|member| (member.parameter, has_gradients)).collect();
        Some(HookBucket {
            planned: index,
            index,
            is_last: false,
            is_started: false,
            layout: Layout::Dense,
            members,
            factor,
        })
    }

    pub fn stale(&self) -> Vec<usize> {
        self.stale.iter().copied().collect()
    }

    /// For each bucket that was started, the bucket if the hook's result for it holds, given all ranks' `stale` ones.
    pub fn results(&self, stale: &BTreeSet<usize>) -> Vec<Option<Arc<Bucket>>> {
        (0..self.started)
            .map(|index| (!stale.contains(&index)).then(|| Arc::clone(&self.plan.buckets[index])))
            .collect()
    }
}
