//! Finds the first gradient of a step that is infinite or NaN on this rank.

use std::collections::VecDeque;
use std::sync::Arc;

use bucketline_collectives::Result;
use bucketline_core::checks::NonFiniteGradient;
use bucketline_core::plan::Arrival;

use crate::backend::Later;
use crate::context::Context;

/// A step whose devices may not have looked at all of its gradients yet.
struct Unread {
    step: u64,
    is_scaled: bool,
    arrivals: Arc<[Option<Arrival>]>,
    known: Vec<usize>,
    on_devices: Vec<Box<dyn Later<Vec<usize>>>>,
}

#[derive(Default)]
pub struct NonFiniteWatch {
    unread: VecDeque<Unread>,
}

impl NonFiniteWatch {
    /// `known` are the parameters that have been found to have such a gradient already.
    pub fn add(
        &mut self,
        context: &Context,
        arrivals: &Arc<[Option<Arrival>]>,
        known: Vec<usize>,
        on_devices: Vec<Box<dyn Later<Vec<usize>>>>,
    ) {
        if !known.is_empty() || !on_devices.is_empty() {
            let (step, is_scaled) = (context.step, context.options.loss_scale.is_some());
            self.unread.push_back(Unread { step, is_scaled, arrivals: Arc::clone(arrivals), known, on_devices });
        }
    }

    /// What has been found in the steps that the devices have finished since the last call.
    pub fn take(&mut self) -> Result<Vec<NonFiniteGradient>> {
        let mut findings = Vec::new();
        while let Some(Unread { step, is_scaled, arrivals, known, on_devices }) = self.unread.front()
            && let Some(found) = on_devices.iter().map(|later| later.get()).collect::<Result<Option<Vec<_>>>>()?
        {
            let position = |&at: &usize| arrivals[at].map_or(u32::MAX, |arrival| arrival.position);
            let first = known.iter().chain(found.iter().flatten()).copied().min_by_key(position);
            findings.extend(first.map(|parameter| NonFiniteGradient { step: *step, parameter, is_scaled: *is_scaled }));
            self.unread.pop_front();
        }
        Ok(findings)
    }
}
