//! A run's incidents in little memory. Once the weights are NaN, every step has one.

use std::collections::BTreeMap;
use std::sync::Arc;

use bucketline_core::{Incident, IncidentKind};

/// The first incident of each kind, and how often that kind has come since.
#[derive(Clone, Default)]
pub struct Incidents(BTreeMap<IncidentKind, Series>);

#[derive(Clone)]
pub(super) struct Series {
    pub(super) first: Arc<Incident>,
    pub(super) count: u64,
    pub(super) last_step: u64,
}

impl Incidents {
    pub(crate) fn add(&mut self, incident: &Arc<Incident>) {
        let new = || Series { first: Arc::clone(incident), count: 0, last_step: 0 };
        let series = self.0.entry(incident.kind).or_insert_with(new);
        (series.count, series.last_step) = (series.count + 1, incident.step);
    }

    /// Without the kinds that first came after step `until`.
    pub(crate) fn until(mut self, until: u64) -> Self {
        self.0.retain(|_, series| series.first.step <= until);
        self
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Series> {
        self.0.values()
    }
}
