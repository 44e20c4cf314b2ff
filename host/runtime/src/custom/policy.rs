//! The part of a reduction policy that runs on every rank.

use std::collections::BTreeMap;
use std::sync::Arc;

use bucketline_collectives::{Error, Result};
use bucketline_core::Codec;
use bucketline_core::plan::{Observations, PlanSpec};
use bucketline_core::program::{Program, Slot, SlotKind};
use parking_lot::Mutex;

use crate::state::Slots;

/// It lasts from plan to plan.
pub type Guest = Arc<Mutex<Box<dyn Codec>>>;

#[derive(Default)]
pub struct RankPolicy {
    pub name: String,
    pub key: String,
    pub guest: Option<Guest>,
    /// For each parameter in a bucket with programs. One that has none travels exactly.
    pub programs: BTreeMap<usize, Option<Program>>,
    pub slots: Slots,
    /// Whether any recipe is custom.
    pub is_custom: bool,
}

/// The one number for each of `len` values that a guest's `encode` keeps.
pub fn guest_slot(len: usize) -> Slot {
    Slot { name: Slot::OF_CODEC.into(), kind: SlotKind::Local, len }
}

impl RankPolicy {
    /// Each rank checks the programs again, and so runs nothing on another's word.
    pub fn new(spec: &PlanSpec, known: &Observations, guest: Option<Guest>) -> Result<Self> {
        let mut policy =
            Self { name: spec.reduction.clone(), key: spec.reduction_key.clone(), guest, ..Self::default() };
        for (group, recipe) in spec.groups.iter().zip(&spec.recipes) {
            let has_programs = group.iter().any(|parameter| spec.programs.contains_key(parameter));
            policy.is_custom |= recipe.custom.is_some();
            for &parameter in group {
                let len = known.parameters[parameter].values();
                let check = |instructions: &Vec<_>| Program::check(instructions, len, known.ranks);
                let program = spec.programs.get(&parameter).map(check).transpose().map_err(Error::Internal)?;
                let slots = match &program {
                    Some(program) => program.slots.clone(),
                    None => Vec::from_iter((recipe.custom.is_some() && !has_programs).then(|| guest_slot(len))),
                };
                policy.slots.insert(parameter, slots);
                policy.programs.extend(has_programs.then_some((parameter, program)));
            }
        }
        Ok(policy)
    }
}
