//! Traces gradients that are infinite or NaN to their step, rank and parameter.

use std::collections::VecDeque;

use bucketline_collectives::Result;
use bucketline_core::name_ranks;
use bucketline_cuda::{Event, Words};
use serde::{Deserialize, Serialize};

use crate::Parameter;
use crate::planning::Arrival;

/// What one rank has found in its own gradients.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Sighting {
    step: u64,
    /// The first that backward reached, and so the nearest to the cause.
    parameter: usize,
    is_scaled: bool,
}

/// A step in which gradients were infinite or NaN.
#[derive(Clone, Debug)]
pub struct NonFinite {
    /// The step.
    pub step: u64,
    /// The first rank that had one of its own.
    pub rank: usize,
    /// Whether the loss is known to have been scaled, in which case the scaler expects overflows.
    pub is_scaled: bool,
    /// The step, the ranks and the parameter, in words.
    pub text: String,
}

/// A step whose devices may not have looked at all of its gradients yet.
struct Unread {
    step: u64,
    is_scaled: bool,
    arrivals: Vec<Option<Arrival>>,
    on_cpu: Vec<usize>,
    /// For each device, a word for each parameter, and when those are final.
    on_devices: Vec<(Words, Event)>,
}

#[derive(Default)]
pub struct NonFiniteWatch {
    unread: VecDeque<Unread>,
}

impl Unread {
    fn sighting(&self) -> Option<Sighting> {
        let is_marked = |&at: &usize| self.on_devices.iter().any(|(words, _)| words.get(at) != 0);
        let on_devices = (0..self.arrivals.len()).take_while(|_| !self.on_devices.is_empty()).filter(is_marked);
        let position = |&at: &usize| self.arrivals[at].map_or(u32::MAX, |arrival| arrival.position);
        let parameter = self.on_cpu.iter().copied().chain(on_devices).min_by_key(position)?;
        Some(Sighting { step: self.step, parameter, is_scaled: self.is_scaled })
    }
}

impl NonFiniteWatch {
    /// `on_cpu` are the parameters that are known to have such a gradient.
    pub fn add(
        &mut self,
        step: u64,
        is_scaled: bool,
        arrivals: &[Option<Arrival>],
        on_cpu: Vec<usize>,
        on_devices: Vec<(Words, Event)>,
    ) {
        if !on_cpu.is_empty() || !on_devices.is_empty() {
            self.unread.push_back(Unread { step, is_scaled, arrivals: arrivals.to_vec(), on_cpu, on_devices });
        }
    }

    /// What has been found in the steps that the devices have finished since the last call.
    pub fn take(&mut self) -> Result<Vec<Sighting>> {
        let mut sightings = Vec::new();
        while let Some(oldest) = self.unread.front() {
            for (_, event) in &oldest.on_devices {
                if !event.is_done()? {
                    return Ok(sightings);
                }
            }
            sightings.extend(self.unread.pop_front().and_then(|oldest| oldest.sighting()));
        }
        Ok(sightings)
    }
}

impl NonFinite {
    /// The steps in all ranks' sightings, oldest first.
    pub(crate) fn of<'a>(sightings: impl Iterator<Item = &'a [Sighting]>, parameters: &[Parameter]) -> Vec<Self> {
        let mut all: Vec<_> =
            sightings.enumerate().flat_map(|(rank, all)| all.iter().map(move |&one| (rank, one))).collect();
        all.sort_by_key(|(_, sighting)| sighting.step);
        let describe = |of_step: &[(usize, Sighting)]| {
            let (rank, Sighting { step, parameter, .. }) = of_step[0];
            let mut others: Vec<usize> =
                of_step.iter().map(|&(other, _)| other).filter(|&other| other != rank).collect();
            others.dedup();
            let name = parameters.get(parameter).map_or("", |parameter| &parameter.name);
            let also = if others.is_empty() {
                String::new()
            } else {
                format!(", and there was one on {} too", name_ranks(&others))
            };
            let text = format!(
                "step {step}: on rank {rank}, the first gradient that is infinite or NaN is that of {name}{also}"
            );
            Self { step, rank, is_scaled: of_step.iter().any(|(_, sighting)| sighting.is_scaled), text }
        };
        all.chunk_by(|a, b| a.1.step == b.1.step).map(describe).collect()
    }

    /// One that no rank had by itself.
    pub(crate) fn in_result(step: u64, is_scaled: bool, parameter: &Parameter) -> Self {
        let text = format!("step {step}: the gradient of {} overflowed as it was reduced", parameter.name);
        Self { step, rank: 0, is_scaled, text }
    }
}
