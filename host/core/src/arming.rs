//! Which backward passes are steps of which of a process's wrapped models.
//!
//! A backward is synchronised if it is the first since a synchronised forward, or runs through the outputs of one.

use std::collections::{BTreeMap, HashSet};

use crate::Misuse;

/// Wrappers are numbered in the order of wrapping, which all ranks share.
pub type WrapperId = u64;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// A gradient that comes now stays local.
    Local,
    /// It begins a step.
    Armed,
    Running,
    /// Backward has ended, and the user is to finalize it. If it `is_armed` again, a gradient is an error.
    Ended {
        is_armed: bool,
    },
    /// Another wrapper has taken its place.
    Retired,
}

struct Wrapper {
    phase: Phase,
    /// Their identities.
    parameters: HashSet<usize>,
    devices: Vec<usize>,
    in_place: bool,
    /// The other wrappers that have one of its parameters.
    sharing: Vec<WrapperId>,
    is_finalized_by_hand: bool,
    /// Whether a backward through the last synchronised forward's outputs will show.
    outputs_are_watched: bool,
}

/// What a backward that has reached a forward's outputs means for a wrapper.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OnOutput {
    /// Nothing.
    Ignore,
    /// It is a step.
    Begin,
    /// It is one only if a gradient arrives. Call [`Wrappers::disarm`] when it ends.
    ArmedForThisPass,
}

/// How other wrappers bear on a step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rivals {
    /// One of them has some of the same parameters, and may write a gradient before this one has reduced it.
    pub is_shared: bool,
    /// Of the models in one backward, only the one whose step ends first launches buckets on a device in it.
    pub gives_way: bool,
    /// No other wrapper can have a step in this backward.
    pub is_alone: bool,
}

/// A process's wrappers. A call with the id of one that was removed does nothing.
#[derive(Default)]
pub struct Wrappers {
    all: BTreeMap<WrapperId, Wrapper>,
    next_id: WrapperId,
}

impl Phase {
    fn is_armed(self) -> bool {
        matches!(self, Self::Armed | Self::Running | Self::Ended { is_armed: true })
    }

    fn armed(self, is_armed: bool) -> Self {
        match self {
            Self::Local | Self::Armed if is_armed => Self::Armed,
            Self::Local | Self::Armed => Self::Local,
            Self::Ended { .. } => Self::Ended { is_armed },
            Self::Running | Self::Retired => self,
        }
    }
}

impl Wrappers {
    /// None yet.
    pub const fn new() -> Self {
        Self { all: BTreeMap::new(), next_id: 0 }
    }

    /// `parameters` identify its tensors, and `devices` its GPUs. With `in_place` its gradients are views of its buckets.
    pub fn add(&mut self, parameters: HashSet<usize>, devices: Vec<usize>, in_place: bool) -> WrapperId {
        let (id, mut sharing) = (self.next_id, Vec::new());
        self.next_id += 1;
        for (&number, other) in self.all.iter_mut().filter(|(_, other)| !other.parameters.is_disjoint(&parameters)) {
            // A forward of an earlier wrapper whose backward never came must not claim this one's.
            other.phase = other.phase.armed(false);
            other.sharing.push(id);
            sharing.push(number);
        }
        let (phase, is_finalized_by_hand, outputs_are_watched) = (Phase::Local, false, false);
        let wrapper =
            Wrapper { phase, parameters, devices, in_place, sharing, is_finalized_by_hand, outputs_are_watched };
        self.all.insert(id, wrapper);
        id
    }

    /// The wrapper is gone.
    pub fn remove(&mut self, id: WrapperId) {
        self.all.remove(&id);
        self.all.values_mut().for_each(|other| other.sharing.retain(|&each| each != id));
    }

    /// It takes no gradient from now on.
    pub fn retire(&mut self, id: WrapperId) {
        self.update(id, |wrapper| wrapper.phase = Phase::Retired);
    }

    /// Whether a gradient that comes now belongs to a step.
    pub fn is_armed(&self, id: WrapperId) -> bool {
        self.phase(id).is_armed()
    }

    /// The other wrappers whose step the running backward would begin, were it to reach them.
    pub fn others_armed(&self, id: WrapperId) -> Vec<WrapperId> {
        let waits = |other: &Wrapper| other.phase.is_armed() && other.phase != Phase::Running;
        self.all.iter().filter(|&(&number, other)| number != id && waits(other)).map(|(&number, _)| number).collect()
    }

    /// Fails if a forward that may be differentiated cannot begin.
    pub fn check_forward(&self, id: WrapperId) -> Result<(), Misuse> {
        if matches!(self.phase(id), Phase::Ended { .. }) { Err(Misuse::ForwardBeforeFinalizing) } else { Ok(()) }
    }

    /// A synchronised forward has ended. Its `outputs_are_watched` if [`Self::output_reached`] will be called for them.
    pub fn synchronised_forward_ended(&mut self, id: WrapperId, outputs_are_watched: bool) {
        self.update(id, |wrapper| wrapper.outputs_are_watched = outputs_are_watched);
        self.arm(id, true);
    }

    /// A forward under `no_sync` has ended. An earlier one whose backward never came must not synchronise this one's,
    /// unless there is no other way to notice that backward.
    pub fn local_forward_ended(&mut self, id: WrapperId) {
        if self.all.get(&id).is_some_and(|wrapper| wrapper.outputs_are_watched) {
            self.disarm(id);
        }
    }

    /// A backward has reached a synchronised forward's outputs. It `may_sync` outside `no_sync`. It `accumulates` unless
    /// it is an `autograd.grad`, which other ranks need not be running, or a `backward(inputs=)`, which looks the same.
    pub fn output_reached(&mut self, id: WrapperId, may_sync: bool, accumulates: bool) -> OnOutput {
        let phase = self.phase(id);
        if phase == Phase::Retired || !(phase.is_armed() || may_sync) {
            OnOutput::Ignore
        } else if accumulates {
            OnOutput::Begin
        } else if phase.is_armed() {
            OnOutput::Ignore
        } else {
            self.arm(id, true);
            OnOutput::ArmedForThisPass
        }
    }

    /// Gradients stay local from now on, unless a step is running.
    pub fn disarm(&mut self, id: WrapperId) {
        self.arm(id, false);
    }

    /// Fails if a step cannot begin now.
    pub fn check_backward(&self, id: WrapperId) -> Result<Rivals, Misuse> {
        let own = self.all.get(&id).ok_or(Misuse::NoStep)?;
        let mut sharing = own.sharing.iter().filter_map(|other| self.all.get(other));
        if matches!(own.phase, Phase::Ended { .. }) {
            return Err(Misuse::BackwardBeforeFinalizing);
        }
        if sharing.clone().any(|other| other.phase == Phase::Running && (own.in_place || other.in_place)) {
            return Err(Misuse::SharedInPlace);
        }
        let is_ahead =
            |other: &Wrapper| other.phase.is_armed() && other.devices.iter().any(|at| own.devices.contains(at));
        Ok(Rivals {
            is_shared: sharing.any(|other| other.phase != Phase::Retired),
            gives_way: self.all.range(..id).any(|(_, other)| is_ahead(other)),
            is_alone: !self.all.iter().any(|(&number, other)| number != id && other.phase.is_armed()),
        })
    }

    /// Its step has begun.
    pub fn backward_began(&mut self, id: WrapperId) {
        self.enter(id, Phase::Running);
    }

    /// Says whether the step is to be finished now, and not by [`Self::finalize`].
    pub fn backward_ended(&mut self, id: WrapperId) -> bool {
        let is_by_hand = self.all.get(&id).is_some_and(|wrapper| wrapper.is_finalized_by_hand);
        self.enter(id, if is_by_hand { Phase::Ended { is_armed: false } } else { Phase::Local });
        !is_by_hand
    }

    /// Its backward has raised.
    pub fn backward_failed(&mut self, id: WrapperId) {
        self.enter(id, Phase::Local);
    }

    /// Whether the user finalizes each backward from now on.
    pub fn set_finalized_by_hand(&mut self, id: WrapperId, is_by_hand: bool) -> Result<(), Misuse> {
        self.check_reduced(id).map(|()| self.update(id, |wrapper| wrapper.is_finalized_by_hand = is_by_hand))
    }

    /// The user asks for the step to be finished.
    pub fn finalize(&mut self, id: WrapperId) -> Result<(), Misuse> {
        let Phase::Ended { is_armed } = self.phase(id) else { return Err(Misuse::NothingToFinalize) };
        self.enter(id, Phase::Local.armed(is_armed));
        Ok(())
    }

    /// Fails while a step is unfinished.
    pub fn check_reduced(&self, id: WrapperId) -> Result<(), Misuse> {
        if matches!(self.phase(id), Phase::Running | Phase::Ended { .. }) { Err(Misuse::NotReduced) } else { Ok(()) }
    }

    fn phase(&self, id: WrapperId) -> Phase {
        self.all.get(&id).map_or(Phase::Retired, |wrapper| wrapper.phase)
    }

    fn arm(&mut self, id: WrapperId, is_armed: bool) {
        self.enter(id, self.phase(id).armed(is_armed));
    }

    fn enter(&mut self, id: WrapperId, phase: Phase) {
        if self.phase(id) != Phase::Retired {
            self.update(id, |wrapper| wrapper.phase = phase);
        }
    }

    fn update(&mut self, id: WrapperId, change: impl FnOnce(&mut Wrapper)) {
        self.all.get_mut(&id).map(change);
    }
}
