//! Times the steps of a model on CUDA devices.
//!
//! The host runs ahead of a device and must not wait for it. So each rank reads a step's events once they have come,
//! sends the reading with a later close, and the step's record is complete when every rank's reading is in.

use std::collections::VecDeque;

use bucketline_collectives::Result;
use bucketline_cuda::Event;
use serde::{Deserialize, Serialize};

use crate::stepping::{DeviceStep, Marks};
use crate::{RankTiming, StepRecord};

/// A host is never this many steps ahead, so older ones have lost a reading to a failed step.
const MOST_WAITING: usize = 64;

/// The events of one step on this rank.
pub struct StepMarks {
    pub step: u64,
    pub devices: Vec<DeviceStep>,
    /// The end of backward on each device.
    pub backward: Vec<Event>,
    /// For each bucket with a timing; none if it is on the CPU.
    pub buckets: Vec<Option<Marks>>,
}

/// The times of one step on one rank's devices.
#[derive(Serialize, Deserialize)]
pub struct Reading {
    step: u64,
    interval_us: Option<u64>,
    backward_us: u64,
    overflowed: bool,
    /// A bucket's first and last gradient, its start and its end.
    buckets: Vec<Option<[u64; 4]>>,
}

struct Waiting {
    record: StepRecord,
    on_device: Vec<bool>,
    missing: usize,
}

#[derive(Default)]
pub struct Timekeeper {
    unread: VecDeque<StepMarks>,
    last_origin: Option<Event>,
    waiting: VecDeque<Waiting>,
}

impl StepMarks {
    fn have_come(&self) -> Result<bool> {
        let origins = self.devices.iter().map(|device| &device.origin);
        let of_buckets = self
            .buckets
            .iter()
            .flatten()
            .flat_map(|marks| marks.first.iter().chain(&marks.ready).chain([&marks.stretch.end]));
        for event in self.backward.iter().chain(origins).chain(of_buckets) {
            if !event.is_done()? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn read(&self, last_origin: Option<&Event>) -> Result<Reading> {
        let bucket = |Marks { origin, first, ready, stretch }: &Marks| -> Result<_> {
            let (start, end) = (stretch.start.us_since(origin)?, stretch.end.us_since(origin)?);
            let before = |event: &Option<Event>, limit: u64| {
                event.as_ref().map_or(Ok(limit), |event| event.us_since(origin).map(|us| us.min(limit)))
            };
            let ready = before(ready, start)?;
            Ok([before(first, ready)?, ready, start, end])
        };
        let ends = self.backward.iter().zip(&self.devices).map(|(end, device)| end.us_since(&device.origin));
        Ok(Reading {
            step: self.step,
            interval_us: last_origin.map(|last| self.devices[0].origin.us_since(last)).transpose()?,
            backward_us: ends.collect::<Result<Vec<_>>>()?.into_iter().max().unwrap_or(0),
            overflowed: self.devices.iter().any(DeviceStep::has_overflowed),
            buckets: self.buckets.iter().map(|marks| marks.as_ref().map(bucket).transpose()).collect::<Result<_>>()?,
        })
    }
}

impl Timekeeper {
    /// Holds `record`, with its host times, until the readings of all ranks' `marks` are in.
    pub fn expect(&mut self, record: StepRecord, marks: StepMarks) {
        let (on_device, missing) = (marks.buckets.iter().map(Option::is_some).collect(), record.ranks.len());
        self.waiting.push_back(Waiting { record, on_device, missing });
        self.waiting.drain(..self.waiting.len().saturating_sub(MOST_WAITING));
        self.unread.push_back(marks);
    }

    /// This rank's steps that the devices have finished since the last call. A device's failure is left to the step.
    pub fn take_readings(&mut self) -> Vec<Reading> {
        let mut readings = Vec::new();
        while let Some(marks) = self.unread.pop_front_if(|marks| marks.have_come().unwrap_or(true)) {
            readings.extend(marks.read(self.last_origin.as_ref()));
            self.last_origin = Some(marks.devices[0].origin.clone());
        }
        readings
    }

    /// Takes in each rank's readings, and returns the records that are complete with them.
    pub fn complete<'a>(&mut self, readings: impl Iterator<Item = &'a [Reading]>) -> Vec<StepRecord> {
        for (rank, reading) in readings.enumerate().flat_map(|(rank, all)| all.iter().map(move |one| (rank, one))) {
            if let Some(waiting) = self.waiting.iter_mut().find(|waiting| waiting.record.step == reading.step) {
                reading.apply(&mut waiting.record.ranks[rank]);
                waiting.missing -= 1;
            }
        }
        let settled = self.waiting.iter().rposition(|waiting| waiting.missing == 0).map_or(0, |last| last + 1);
        self.waiting.drain(..settled).filter(|waiting| waiting.missing == 0).map(Waiting::into_record).collect()
    }
}

impl Reading {
    fn apply(&self, timing: &mut RankTiming) {
        for (bucket, times) in timing.buckets.iter_mut().zip(&self.buckets) {
            if let Some(times) = *times {
                [bucket.first_us, bucket.ready_us, bucket.start_us, bucket.end_us] = times;
            }
        }
        timing.interval_us = self.interval_us;
        timing.overflowed |= self.overflowed;
        // A gap between two hooks says when the host queued work, not how long that took.
        timing.longest_gap = None;
        timing.backward_us = timing.backward_us.max(self.backward_us);
        let last_end = timing.buckets.iter().map(|bucket| bucket.end_us).max().unwrap_or(0);
        timing.exposed_us = last_end.saturating_sub(timing.backward_us);
    }
}

impl Waiting {
    /// NCCL does not say when the ranks met. The one that came last did not wait, so its time is the transfer's.
    fn into_record(self) -> StepRecord {
        let Self { mut record, on_device, .. } = self;
        for at in (0..on_device.len()).filter(|&at| on_device[at]) {
            let mut buckets: Vec<_> = record.ranks.iter_mut().filter_map(|rank| rank.buckets.get_mut(at)).collect();
            let shortest =
                buckets.iter().map(|bucket| bucket.end_us.saturating_sub(bucket.start_us)).min().unwrap_or(0);
            buckets.iter_mut().for_each(|bucket| bucket.met_us = bucket.end_us - shortest);
        }
        record
    }
}
