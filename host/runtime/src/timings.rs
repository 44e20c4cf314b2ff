//! Gets each step's timings to rank 0, on the exchanges that the steps make anyway.
//!
//! The other ranks get only a few totals from each rank. A device's times are known a step or more late, since the host
//! runs ahead of it and must not wait, so a step's record is published once every rank's part has come.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use bucketline_collectives::{Call, Channel, Result};
use bucketline_core::checks::MOST_STEPS_AHEAD;
use bucketline_core::{BucketTiming, Gap, RankTiming, StepRecord};
use bucketline_cuda::Interval;
use bucketline_telemetry::{Event, Monitor};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::backend::{BucketTimes, Later, StepTimes};
use crate::exchange::in_step;

/// This rank's timing of a step by the host's clock, and what its devices will add.
#[derive(Default)]
pub struct OwnTiming {
    pub timing: RankTiming,
    pub step_times: Vec<Box<dyn Later<StepTimes>>>,
    /// One for each bucket.
    pub bucket_times: Vec<Option<Box<dyn Later<BucketTimes>>>>,
    /// Each with the position of its bucket.
    pub norms: Vec<(usize, Norm)>,
    /// The devices' collectives before backward.
    pub device_waits: Vec<Interval>,
}

/// The norm of a rank's gradients in a bucket.
pub struct Norm {
    pub squares: Box<dyn Later<f64>>,
    pub loss_scale: Option<f32>,
}

impl Norm {
    /// Says whether it is known yet.
    pub fn write(&self, timing: &mut BucketTiming) -> Result<bool> {
        let Some(squares) = self.squares.get()? else { return Ok(false) };
        let norm = squares.sqrt() / self.loss_scale.map_or(1.0, f64::from);
        timing.norm = Some(norm.abs() as f32).filter(|norm| norm.is_finite());
        Ok(true)
    }
}

/// What only rank 0 gets of a rank's timing.
#[derive(Default, Serialize, Deserialize)]
struct Details {
    buckets: Vec<BucketTiming>,
    longest_gap: Option<Gap>,
    next_gaps: Vec<Gap>,
}

#[derive(Default)]
struct Incomplete {
    ranks: BTreeMap<usize, RankTiming>,
    /// Once the step has ended well: its record without the ranks, and which buckets were on a device.
    ended: Option<(StepRecord, Vec<bool>)>,
}

#[derive(Default)]
pub struct Timings {
    on_devices: VecDeque<(u64, OwnTiming)>,
    incomplete: BTreeMap<u64, Incomplete>,
}

impl OwnTiming {
    pub fn add(&mut self, timing: BucketTiming, times: Option<Box<dyn Later<BucketTimes>>>, norm: Option<Norm>) {
        self.norms.extend(norm.map(|norm| (self.timing.buckets.len(), norm)));
        self.timing.buckets.push(timing);
        self.bucket_times.push(times);
    }

    /// Nothing until the devices have finished the step.
    fn read(&self) -> Result<Option<RankTiming>> {
        let mut timing = self.timing.clone();
        for (bucket, later) in timing.buckets.iter_mut().zip(&self.bucket_times).rev() {
            let Some(later) = later else { continue };
            let Some(times) = later.get()? else { return Ok(None) };
            [bucket.first_us, bucket.ready_us, bucket.start_us, bucket.end_us] = times;
        }
        for later in self.step_times.iter().rev() {
            let Some(StepTimes { interval_us, backward_us, overflowed }) = later.get()? else { return Ok(None) };
            (timing.interval_us, timing.backward_us) = (interval_us, timing.backward_us.max(backward_us));
            timing.overflowed |= overflowed;
        }
        for (at, norm) in &self.norms {
            if !norm.write(&mut timing.buckets[*at])? {
                return Ok(None);
            }
        }
        for Interval { start, end } in &self.device_waits {
            if !end.is_done()? {
                return Ok(None);
            }
            timing.wait_before_us += end.us_since(start)?;
        }
        // A gap between two hooks says when the host queued work, not how long that took. An idle host costs nothing.
        (timing.longest_gap, timing.next_gaps, timing.idle_us) = (None, Vec::new(), None);
        let last_end = timing.buckets.iter().map(|bucket| bucket.end_us).max().unwrap_or(0);
        timing.exposed_us = last_end.saturating_sub(timing.backward_us);
        Ok(Some(timing))
    }
}

impl Timings {
    /// Gathers the ranks' `message`. The timings that are ready go with it, among them `own` of `step` unless that
    /// waits for a device.
    pub fn gather<M: Serialize + DeserializeOwned>(
        &mut self,
        channel: &mut Channel,
        name: &str,
        message: M,
        own: Option<(u64, &OwnTiming)>,
    ) -> Result<Vec<M>> {
        let mut ready = self.take_ready();
        ready.extend(own.filter(|(_, own)| own.step_times.is_empty()).map(|(step, own)| (step, own.timing.clone())));
        let detach = |(_, timing): &mut (u64, RankTiming)| Details {
            buckets: std::mem::take(&mut timing.buckets),
            longest_gap: timing.longest_gap.take(),
            next_gaps: std::mem::take(&mut timing.next_gaps),
        };
        let details: Vec<Details> = ready.iter_mut().map(detach).collect();
        let sent = (message, ready);
        let (all, mut all_details) =
            in_step(channel, |channel| channel.gather_with_details(Call::named(name), &sent, &details))?;
        all_details.resize_with(all.len(), Vec::new);
        all_details[channel.rank()] = details;

        let mut messages = Vec::with_capacity(all.len());
        for (rank, ((message, timings), details)) in all.into_iter().zip(all_details).enumerate() {
            let details = details.into_iter().chain(std::iter::repeat_with(Details::default));
            for ((step, totals), Details { buckets, longest_gap, next_gaps }) in timings.into_iter().zip(details) {
                let timing = RankTiming { rank, buckets, longest_gap, next_gaps, ..totals };
                self.incomplete.entry(step).or_default().ranks.insert(rank, timing);
            }
            messages.push(message);
        }
        Ok(messages)
    }

    /// The step of `record` has ended well.
    pub fn end(&mut self, record: StepRecord, own: OwnTiming) {
        let (step, on_device) = (record.step, own.bucket_times.iter().map(Option::is_some).collect());
        self.incomplete.entry(step).or_default().ended = Some((record, on_device));
        self.on_devices.extend((!own.step_times.is_empty()).then_some((step, own)));
    }

    /// Publishes the records that all `ranks` have sent their part of.
    pub fn publish(&mut self, ranks: usize, monitor: &Monitor) {
        let is_complete = |_: &u64, step: &mut Incomplete| step.ended.is_some() && step.ranks.len() == ranks;
        for record in self.incomplete.extract_if(.., is_complete).filter_map(|(_, step)| step.into_record()) {
            monitor.publish(Event::Step(Arc::new(record)));
        }
        while self.incomplete.len() > MOST_STEPS_AHEAD {
            self.incomplete.pop_first();
        }
    }

    /// A device's failure is left to the step.
    fn take_ready(&mut self) -> Vec<(u64, RankTiming)> {
        let mut ready = Vec::new();
        while let Some((step, own)) = self.on_devices.front()
            && let Some(timing) = own.read().transpose()
        {
            ready.extend(timing.ok().map(|timing| (*step, timing)));
            self.on_devices.pop_front();
        }
        ready
    }
}

impl Incomplete {
    /// NCCL does not say when the ranks met. The one that came last did not wait, so its time is the transfer's.
    fn into_record(self) -> Option<StepRecord> {
        let (mut ranks, (record, on_device)) = (Vec::from_iter(self.ranks.into_values()), self.ended?);
        for at in (0..on_device.len()).filter(|&at| on_device[at]) {
            let mut buckets: Vec<_> = ranks.iter_mut().filter_map(|rank| rank.buckets.get_mut(at)).collect();
            let shortest =
                buckets.iter().map(|bucket| bucket.end_us.saturating_sub(bucket.start_us)).min().unwrap_or(0);
            buckets.iter_mut().for_each(|bucket| bucket.met_us = bucket.end_us - shortest);
        }
        Some(StepRecord { ranks, ..record })
    }
}
