//! A policy's own reductions in one step.

use std::sync::Arc;

use bucketline_collectives::{Call, Channel, Result};
use bucketline_core::plan::{Bucket, Reports};
use bucketline_core::{Fallback, FaultRecord, GuestFault, StepOptions};
use bucketline_kernels::compress::mix;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::error_sample::{ErrorSample, relative_error};
use super::policy::RankPolicy;
use super::progress::{CustomReport, NEAR_OVERFLOW, Progress, Work, values_of};
use super::{by_programs, codec};
use crate::backend::PolicyBackend;
use crate::policy_log::PolicyLog;
use crate::state::{State, StateStore};

pub struct CustomStep {
    policy: Arc<RankPolicy>,
    step: u64,
    options: StepOptions,
    before: Arc<State>,
    progress: Arc<Mutex<Progress>>,
}

/// What a rank says before the policy gets a bucket.
#[derive(Serialize, Deserialize)]
struct Readiness {
    is_finite: bool,
    counts: bool,
    /// Of the members' shared states.
    lineage: u64,
    sample: Vec<f32>,
}

/// Of a bucket that the policy has reduced.
pub struct Outcome {
    /// If it was sampled in this step.
    pub error: Option<f32>,
}

impl CustomStep {
    /// If the step has gone on under a `former` plan of the same policy, that work is kept.
    pub fn new(
        policy: &Arc<RankPolicy>,
        step: u64,
        options: StepOptions,
        store: &StateStore,
        former: Option<&Self>,
    ) -> Self {
        let progress =
            former.filter(|former| former.policy.name == policy.name).map(|former| Arc::clone(&former.progress));
        Self {
            policy: Arc::clone(policy),
            step,
            options,
            before: Arc::clone(&store.current),
            progress: progress.unwrap_or_default(),
        }
    }

    /// The step will be skipped by any loss scaler, so the policy's state must not move.
    pub fn note_overflow(&self) {
        self.progress.lock().report.overflowed = true;
    }

    /// The step has ended well.
    pub fn commit(&self, store: &mut StateStore, reports: &mut Reports) {
        let mut progress = self.progress.lock();
        if progress.report.overflowed {
            return store.undo();
        }
        store.commit(std::mem::take(&mut progress.changed));
        progress.scalars.drain(..).for_each(|(parameter, name, value)| reports.add(parameter, name, value));
    }

    /// Replaces the members at `positions` by the policy's result. If it fails on any rank, they hold nothing
    /// useful, and the reports will say so.
    ///
    /// Returns `None`, and leaves them alone, if any rank's are not finite. An overflow thus reaches the loss scaler
    /// whatever the policy would do.
    pub fn reduce(
        &self,
        channel: &mut Channel,
        call: Call<'_>,
        bucket: &Bucket,
        positions: &[usize],
        backend: &mut dyn PolicyBackend,
        loss_scale: Option<f32>,
    ) -> Result<Option<Outcome>> {
        let (dtype, fallback) = (bucket.dtype, bucket.recipe.custom);
        let members: Vec<_> = positions.iter().map(|&position| &bucket.members[position]).collect();
        let lineages = members.iter().map(|member| self.before.get(&member.parameter).map_or(0, |state| state.lineage));
        let sample = ErrorSample::new(self.step, dtype, &members);
        let values: Vec<_> = members.iter().map(|member| values_of(member, dtype)).collect();
        let are_huge = backend.exceed(&values, NEAR_OVERFLOW)?;
        let own = Readiness {
            is_finite: !are_huge.contains(&true) || !backend.exceed(&values, f32::MAX)?.contains(&true),
            counts: self.options.weight() > 0.0,
            lineage: lineages.fold(0, mix),
            sample: sample.read(backend)?,
        };
        let all = channel.gather_messages(call, &own)?;
        if all.iter().any(|each| !each.is_finite) {
            return Ok(None);
        }
        let progress = &mut *self.progress.lock();
        progress.taken.extend(members.iter().map(|member| member.parameter));
        let has_programs = members.iter().any(|member| self.policy.programs.contains_key(&member.parameter));
        let counts = all.iter().map(|each| each.counts).collect();
        let work = &mut Work {
            channel,
            call,
            dtype,
            fallback,
            members,
            positions,
            are_huge,
            loss_scale,
            counts,
            before: &self.before,
            progress,
        };
        match &self.policy.guest {
            Some(guest) if !has_programs => backend.edit_on_host(&mut |buffer| {
                codec::reduce(&mut **guest.lock(), buffer, work, self.step, self.options.is_idle())
            })?,
            _ => {
                let are_alike = all.iter().all(|each| each.lineage == own.lineage);
                by_programs::reduce(&self.policy, backend, work, self.step, are_alike)?;
            }
        }
        let exceeded = backend.finish(call)?;
        for at in (0..positions.len()).filter(|&at| exceeded.contains(&positions[at])) {
            work.progress.report.note_not_finite(work.members[at], work.are_huge[at]);
        }
        let samples: Vec<_> = all.iter().filter(|each| each.counts).map(|each| &each.sample[..]).collect();
        let divisor = if fallback == Some(Fallback::Sum) { 1 } else { samples.len() };
        Ok(Some(Outcome { error: relative_error(&sample.read(backend)?, &samples, divisor) }))
    }

    pub fn report(&self) -> CustomReport {
        let log = self.policy.guest.iter().flat_map(|guest| guest.lock().take_log()).collect();
        let mut report = self.progress.lock().report.clone();
        report.log = log;
        report
    }

    /// The fault that every rank's `reports` show, if any. Their logs go to `log`, where one is given.
    pub fn verdict(&self, reports: Vec<CustomReport>, log: Option<&PolicyLog>) -> Option<GuestFault> {
        let (mut progress, fault) = (self.progress.lock(), CustomReport::first_fault(&reports));
        progress.report.overflowed |= reports.iter().any(|report| report.overflowed);
        progress.scalars.clear();
        for (rank, report) in reports.into_iter().enumerate() {
            progress.scalars.extend(report.scalars);
            log.inspect(|log| log.write(self.step, rank, &self.policy.name, report.log));
        }
        let record = fault.map(|(rank, error)| FaultRecord {
            step: self.step,
            rank,
            policy: self.policy.name.clone(),
            error,
        })?;
        Some(GuestFault { record, parameters: progress.taken.iter().copied().collect() })
    }
}
