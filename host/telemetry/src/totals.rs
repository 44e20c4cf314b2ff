//! Sums over a whole run.

use std::collections::BTreeSet;
use std::sync::Arc;

use bucketline_core::{Incident, IncidentKind};

use crate::analysis::{Incidents, Tick};

const MAX_SKIPPED_KEPT: usize = 1 << 20;

/// Sums over a whole run. Times are those of the ticks.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    /// Steps that have ended.
    pub steps: u64,
    /// Steps that a loss scaler skipped.
    pub skipped_steps: u64,
    /// Batches that a rank skipped.
    pub skipped_batches: u64,
    /// Steps with a gradient that was infinite or NaN, and no loss scaler.
    pub nonfinite_steps: u64,
    /// Steps in which the replicas were found to differ.
    pub replica_differences: u64,
    /// Failures of a policy.
    pub faults: u64,
    /// Entries of the history that were new, or changed their state.
    pub swap_events: u64,
    /// Lines that guests wrote.
    pub log_events: u64,
    /// The time of whole steps.
    pub step_us: f64,
    /// The time in collectives before backward.
    pub wait_before_us: f64,
    /// The time in backward's own work.
    pub backward_us: f64,
    /// The time waiting for reduction after backward.
    pub exposed_us: f64,
    /// The time that buckets spent transferring.
    pub communication_us: f64,
    /// The bytes that a rank sent for the buckets.
    pub bytes_sent: f64,
    /// The latest loss scale, where it is known.
    pub loss_scale: Option<f32>,
}

/// Keeps the totals, the incidents, and which steps were skipped: that news may come before a step's own, or after it.
#[derive(Default)]
pub(crate) struct Counters {
    pub(crate) totals: Totals,
    pub(crate) incidents: Incidents,
    skipped: BTreeSet<u64>,
}

impl Counters {
    pub(crate) fn add_tick(&mut self, tick: &Tick) {
        let totals = &mut self.totals;
        totals.steps += 1;
        totals.step_us += tick.step_us.unwrap_or(0) as f64;
        totals.backward_us += tick.backward_us as f64;
        totals.exposed_us += tick.exposed_us as f64;
        totals.communication_us += tick.communication_us as f64;
        totals.wait_before_us += tick.wait_before_us as f64;
        totals.bytes_sent += tick.bytes_sent as f64;
        totals.skipped_batches += tick.skipped_batches as u64;
        totals.loss_scale = tick.loss_scale;
    }

    pub(crate) fn add_incident(&mut self, incident: &Arc<Incident>) {
        match incident.kind {
            IncidentKind::Nonfinite | IncidentKind::NonfiniteDropped => self.totals.nonfinite_steps += 1,
            IncidentKind::ReplicasDiffer => self.totals.replica_differences += 1,
        }
        self.incidents.add(incident);
    }

    /// Two optimizers may each skip the same step.
    pub(crate) fn add_skip(&mut self, step: u64) {
        self.totals.skipped_steps += u64::from(self.skipped.insert(step));
        if self.skipped.len() > MAX_SKIPPED_KEPT {
            self.skipped.pop_first();
        }
    }

    pub(crate) fn with_skip(&self, tick: &Tick) -> Tick {
        Tick { skipped: self.skipped.contains(&tick.step), ..*tick }
    }
}
