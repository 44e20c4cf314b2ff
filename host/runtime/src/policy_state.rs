//! A policy's state as it is saved, and the delivery of residuals whose programs have gone.

use std::collections::{BTreeMap, BTreeSet};

use bucketline_collectives::{self as collectives, Call, Channel};
use bucketline_core::Parameter;
use bucketline_core::program::{Slot, SlotKind};
use bucketline_kernels::compress::{Chain, Dither, Floats, Packing, is_within};
use bucketline_kernels::{Buffer, DType, Op, Reduction, write_from_f32};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::memory::Memory;
use crate::state::{ParameterState, Slots, State, StateStore, seed_of, start_of};

/// One parameter's state on one rank.
#[derive(Default)]
pub struct SavedState {
    /// How many steps its program has run in.
    pub runs: u64,
    /// Its states by name.
    pub values: BTreeMap<String, Floats>,
    /// Which of those is its residual.
    pub residual: Option<String>,
    /// Gradient that an earlier policy has not delivered.
    pub undelivered: Option<Floats>,
}

/// Why a saved state does not fit the policy.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum StateMisfit {
    #[error("it has a state for {0}, which is not a parameter of this model")]
    UnknownParameter(String),
    #[error(
        "for {parameter} it has the states {found:?}, each with its length, but the policy keeps {wanted:?}; give the policy the config that it had"
    )]
    OtherStates { parameter: String, found: Vec<(String, usize)>, wanted: Vec<(String, usize)> },
    #[error("its state for {0} has values that are infinite or NaN")]
    NotFinite(String),
}

/// It is as long as `a`.
fn added(mut a: Floats, b: Floats) -> Floats {
    a.iter_mut().zip(b.iter()).for_each(|(sum, b)| *sum += b);
    a
}

fn total_of(parts: &[Memory]) -> collectives::Result<Option<Floats>> {
    Ok(parts.iter().map(Memory::to_floats).collect::<collectives::Result<Vec<_>>>()?.into_iter().reduce(added))
}

/// By the parameters' names. A state that has not been stored yet is given with its starting value.
pub fn save(
    state: &State,
    slots: &Slots,
    parameters: &[Parameter],
) -> collectives::Result<BTreeMap<String, SavedState>> {
    let save = |(&at, slots): (&usize, &Vec<Slot>)| {
        let (name, state) = (&parameters[at].name, state.get(&at).cloned().unwrap_or_default());
        let named = |slot: &Slot| {
            let start = Chain::<&[u8]>::new(slot.len, start_of(slot, seed_of(name)));
            let fill =
                |values: &mut [f32]| start.pack(Packing::F32, Dither::default(), bytemuck::cast_slice_mut(values));
            let values = state.get(slot).map_or_else(|| Ok(Floats::filled(slot.len, fill)), Memory::to_floats)?;
            Ok((slot.name.clone(), values))
        };
        let saved = SavedState {
            runs: state.runs,
            values: slots.iter().map(named).collect::<collectives::Result<_>>()?,
            residual: slots.iter().find(|slot| slot.kind == SlotKind::Residual).map(|slot| slot.name.clone()),
            undelivered: total_of(&state.undelivered)?,
        };
        Ok((name.clone(), saved))
    };
    slots.iter().map(save).collect()
}

pub fn load(
    saved: BTreeMap<String, SavedState>,
    slots: &Slots,
    parameters: &[Parameter],
) -> Result<State, StateMisfit> {
    let positions: BTreeMap<_, _> =
        parameters.iter().enumerate().map(|(at, parameter)| (&parameter.name, at)).collect();
    let load = |(name, SavedState { runs, mut values, residual, mut undelivered }): (String, SavedState)| {
        let Some(&at) = positions.get(&name) else { return Err(StateMisfit::UnknownParameter(name)) };
        let slots = slots.get(&at).map_or(&[][..], Vec::as_slice);
        // A policy that follows the timings may have had a program for it then, and have none now.
        if slots.is_empty() {
            let residual = residual.and_then(|name| std::mem::take(&mut values).remove(&name));
            undelivered = undelivered.into_iter().chain(residual).reduce(added);
        }
        let mut found: Vec<_> = values.iter().map(|(name, values)| (name.clone(), values.len())).collect();
        let mut wanted: Vec<_> = slots.iter().map(|slot| (slot.name.clone(), slot.len)).collect();
        wanted.sort();
        found.extend(
            undelivered
                .iter()
                .filter(|it| it.len() != parameters[at].values())
                .map(|it| ("undelivered".into(), it.len())),
        );
        if found != wanted {
            return Err(StateMisfit::OtherStates { parameter: name, found, wanted });
        }
        let residuals =
            slots.iter().filter(|slot| slot.kind == SlotKind::Residual).filter_map(|slot| values.get(&slot.name));
        if !residuals.chain(&undelivered).all(|values| is_within(values, f32::MAX)) {
            return Err(StateMisfit::NotFinite(name));
        }
        let undelivered = Vec::from_iter(undelivered.map(Memory::from));
        let mut state = ParameterState { runs, lineage: runs, undelivered, ..ParameterState::default() };
        for (slot, values) in slots.iter().filter_map(|slot| Some((slot, values.remove(&slot.name)?))) {
            match slot.kind {
                SlotKind::Shared { .. } => {
                    state.lineage = xxh3_64_with_seed(bytemuck::cast_slice(&values), state.lineage)
                }
                // It is what a rank saves that another sends for, and needs neither memory nor delivery.
                _ if values.iter().all(|value| value.to_bits() == 0) => continue,
                _ => {}
            }
            state.store(slot, values.into());
        }
        Ok((at, state))
    };
    saved.into_iter().map(load).collect()
}

/// The parameters for which this rank has undelivered gradient.
pub fn undelivered(state: &State) -> Vec<usize> {
    state.iter().filter(|(_, state)| !state.undelivered.is_empty()).map(|(&parameter, _)| parameter).collect()
}

/// A collective call. For each of `due`, the mean over the ranks of what is undelivered, as a gradient under `loss_scale`.
pub fn deliver(
    channel: &mut Channel,
    name: &str,
    store: &mut StateStore,
    due: &BTreeSet<usize>,
    parameters: &[Parameter],
    loss_scale: f32,
) -> collectives::Result<Vec<(usize, Buffer)>> {
    let deliver = |&at: &usize| {
        let mut state = store.current.get(&at).cloned().unwrap_or_default();
        // A policy that was taken out may have left anything.
        let own = total_of(&std::mem::take(&mut state.undelivered))?.filter(|values| is_within(values, f32::MAX));
        store.commit([(at, state)].into());
        let mut mean = own.unwrap_or_else(|| Floats::zeroed(parameters[at].values()));
        mean.iter_mut().for_each(|value| *value *= loss_scale);
        let reduction = Reduction::new(Op::mean_of(channel.size()), DType::F32)?;
        channel.all_reduce(Call::named(name), reduction, bytemuck::cast_slice_mut(&mut mean))?;
        let mut gradient = Buffer::scratch(parameters[at].bytes());
        write_from_f32(parameters[at].dtype, &mean, &mut gradient);
        Ok((at, gradient))
    };
    due.iter().map(deliver).collect()
}
