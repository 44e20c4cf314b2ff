//! What a reduction policy keeps from step to step. It is kept by parameter and name, without the loss scale, and on
//! the device that made it.
//!
//! Values never change once they are stored, so an earlier state costs only the values that have been replaced since.

use std::collections::BTreeMap;
use std::sync::Arc;

use bucketline_core::program::{Slot, SlotKind};
use bucketline_kernels::compress::{Operand, mix};
use xxhash_rust::xxh3::xxh3_64;

use crate::memory::Memory;

/// One parameter's state. What is absent has its starting value, and takes no memory.
#[derive(Clone, Default)]
pub struct ParameterState {
    /// How many steps its program has run in, which seeds its noise.
    pub runs: u64,
    /// Equal on ranks whose shared states are.
    pub lineage: u64,
    /// Each with whether it is shared.
    pub named: BTreeMap<String, (Memory, bool)>,
    pub residual: Option<Memory>,
    /// The residuals of programs that have gone. They are added to the next result.
    pub undelivered: Vec<Memory>,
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

/// What `slot` holds before anything is stored, for the parameter with that `seed`.
pub fn start_of<B>(slot: &Slot, seed: u64) -> Operand<B> {
    match slot.kind {
        SlotKind::Shared { starts_as_noise: true } => Operand::Noise(mix(seed, seed_of(&slot.name))),
        _ => Operand::Constant(0.0),
    }
}

impl ParameterState {
    pub fn get(&self, slot: &Slot) -> Option<&Memory> {
        let kept = match slot.kind {
            SlotKind::Residual => self.residual.as_ref(),
            kind => self
                .named
                .get(&slot.name)
                .filter(|(_, is_shared)| *is_shared == (kind != SlotKind::Local))
                .map(|(values, _)| values),
        };
        kept.filter(|values| values.len() == slot.len * size_of::<f32>())
    }

    pub fn store(&mut self, slot: &Slot, values: Memory) {
        match slot.kind {
            SlotKind::Residual => self.residual = Some(values),
            kind => drop(self.named.insert(slot.name.clone(), (values, kind != SlotKind::Local))),
        }
    }

    /// Another rank runs the program's local operations.
    pub fn give_up_local(&mut self) {
        self.named.retain(|_, (_, is_shared)| *is_shared);
        self.give_up_residual();
    }

    fn give_up_residual(&mut self) {
        self.undelivered.extend(self.residual.take());
    }

    /// Starts again with what must be the same on all ranks.
    pub fn forget_shared(&mut self) {
        self.named.retain(|_, (_, is_shared)| !*is_shared);
        (self.runs, self.lineage) = (0, 0);
    }

    fn fit(&mut self, slots: &[Slot]) {
        self.named.retain(|name, _| slots.iter().any(|slot| slot.name == *name && slot.kind != SlotKind::Residual));
        if slots.iter().all(|slot| slot.kind != SlotKind::Residual) {
            self.give_up_residual();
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

    pub fn drop_residuals(&mut self) {
        self.update(|_, state| state.residual = None);
    }

    fn update(&mut self, change: impl Fn(usize, &mut ParameterState)) {
        for state in [&mut self.current, &mut self.before] {
            Arc::make_mut(state).iter_mut().for_each(|(&parameter, state)| change(parameter, state));
        }
    }
}
