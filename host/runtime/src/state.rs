//! What a reduction policy keeps from step to step. It is kept by parameter and name, and without the loss scale.
//!
//! Values never change once they are stored, so an earlier state costs only the values that have been replaced since.

use std::collections::BTreeMap;
use std::sync::Arc;

use bucketline_core::program::{Slot, SlotKind};
use bucketline_kernels::compress::{Floats, fill_with_noise, mix};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// One parameter's state. What is absent has its starting value, and takes no memory.
#[derive(Clone, Default)]
pub struct ParameterState {
    /// How many steps its program has run in, which seeds its noise.
    pub runs: u64,
    /// Equal on ranks whose shared states are.
    pub lineage: u64,
    /// Each with whether it is shared.
    pub named: BTreeMap<String, (Arc<Floats>, bool)>,
    pub residual: Option<Arc<Floats>>,
    /// The residual of a program that has gone. It is added to the next result.
    pub undelivered: Option<Arc<Floats>>,
}

/// By parameter.
pub type State = BTreeMap<usize, ParameterState>;

/// Each planned parameter's states under the present policy.
pub type Slots = BTreeMap<usize, Vec<Slot>>;

#[derive(Default)]
pub struct StateStore {
    pub current: Arc<State>,
    /// As it was before the backward passes of the optimizer's coming step.
    before: Arc<State>,
}

/// The seed of a parameter's noise.
pub fn seed_of(name: &str) -> u64 {
    xxh3_64(name.as_bytes())
}

/// Whether no magnitude exceeds `limit`, and none is NaN. It does not stop early, so that it is vectorised.
pub fn is_within(values: &[f32], limit: f32) -> bool {
    values.iter().fold(true, |all, value| all & (value.abs() <= limit))
}

/// It is as long as `a`.
pub fn added(a: &[f32], b: &[f32]) -> Floats {
    let mut sums = Floats::copy_of(a);
    sums.iter_mut().zip(b).for_each(|(sum, b)| *sum += b);
    sums
}

impl ParameterState {
    pub fn get(&self, slot: &Slot) -> Option<&Arc<Floats>> {
        let kept = match slot.kind {
            SlotKind::Residual => self.residual.as_ref(),
            kind => self
                .named
                .get(&slot.name)
                .filter(|(_, is_shared)| *is_shared == (kind != SlotKind::Local))
                .map(|(values, _)| values),
        };
        kept.filter(|values| values.len() == slot.len)
    }

    /// What is stored, or else the starting value.
    pub fn load(&self, slot: &Slot, seed: u64) -> Arc<Floats> {
        self.get(slot).cloned().unwrap_or_else(|| match slot.kind {
            SlotKind::Shared { starts_as_noise: true } => {
                Arc::new(Floats::filled(slot.len, |values| fill_with_noise(mix(seed, seed_of(&slot.name)), values)))
            }
            _ => Arc::new(Floats::zeroed(slot.len)),
        })
    }

    pub fn store(&mut self, slot: &Slot, values: Arc<Floats>) {
        match slot.kind {
            SlotKind::Residual => self.residual = Some(values),
            kind => drop(self.named.insert(slot.name.clone(), (values, kind != SlotKind::Local))),
        }
    }

    /// For a state that has come from outside.
    pub fn start_lineage(&mut self) {
        let shared = self.named.values().filter(|(_, is_shared)| *is_shared);
        self.lineage =
            shared.fold(self.runs, |lineage, (values, _)| xxh3_64_with_seed(bytemuck::cast_slice(values), lineage));
    }

    /// Starts again with what must be the same on all ranks.
    pub fn forget_shared(&mut self) {
        self.named.retain(|_, (_, is_shared)| !*is_shared);
        (self.runs, self.lineage) = (0, 0);
    }

    fn fit(&mut self, slots: &[Slot]) {
        self.named.retain(|name, _| slots.iter().any(|slot| slot.name == *name && slot.kind != SlotKind::Residual));
        if let Some(residual) = self.residual.take_if(|_| slots.iter().all(|slot| slot.kind != SlotKind::Residual)) {
            let earlier = self.undelivered.take();
            self.undelivered = Some(earlier.map_or(Arc::clone(&residual), |earlier| added(&earlier, &residual).into()));
        }
    }
}

impl StateStore {
    /// A step begins. If it `adds_to_last`, one step of the optimizer takes both, or neither.
    pub fn begin(&mut self, adds_to_last: bool) {
        if !adds_to_last {
            self.before = Arc::clone(&self.current);
        }
    }

    pub fn commit(&mut self, changed: State) {
        if !changed.is_empty() {
            Arc::make_mut(&mut self.current).extend(changed);
        }
    }

    /// The optimizer will not take its step.
    pub fn undo(&mut self) {
        self.current = Arc::clone(&self.before);
    }

    pub fn replace(&mut self, state: State) {
        self.current = Arc::new(state);
        self.begin(false);
    }

    /// Drops what has no slot any more, except for a residual, which is then undelivered.
    pub fn fit(&mut self, slots: &Slots) {
        self.update(|parameter, state| slots.get(&parameter).into_iter().for_each(|slots| state.fit(slots)));
    }

    /// For another policy, which takes over only the residuals.
    pub fn keep_only_residuals(&mut self) {
        self.update(|_, state| {
            state.named.clear();
            state.forget_shared();
        });
    }

    fn update(&mut self, change: impl Fn(usize, &mut ParameterState)) {
        for state in [&mut self.current, &mut self.before] {
            Arc::make_mut(state).iter_mut().for_each(|(&parameter, state)| change(parameter, state));
        }
    }
}
