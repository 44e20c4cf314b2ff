//! Steps in Chrome's trace format, which Perfetto opens: a process a rank, a thread for backward and one a bucket.

use std::collections::BTreeMap;
use std::sync::Arc;

use bucketline_core::{PlanRecord, RankTiming, StepRecord};
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};

use super::ranks::starts_us;

/// Steps in Chrome's trace format. They are turned into events only while they are serialised.
pub struct Trace {
    pub(crate) steps: Vec<Arc<StepRecord>>,
    /// By version; those that are still kept.
    pub(crate) plans: BTreeMap<u64, Arc<PlanRecord>>,
}

#[derive(Serialize)]
#[serde(tag = "ph")]
enum TraceEvent<'a> {
    #[serde(rename = "M")]
    Name { name: &'static str, pid: usize, tid: usize, args: Name },
    #[serde(rename = "X")]
    Slice { name: &'static str, pid: usize, tid: usize, ts: u64, dur: u64, args: Details<'a> },
}

#[derive(Serialize)]
struct Name {
    name: String,
}

#[derive(Clone, Copy, Serialize)]
struct Details<'a> {
    step: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    last_parameter: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    bytes_sent: Option<u64>,
}

/// When a rank's step before had ended, and when its backward began.
#[derive(Clone, Copy)]
struct Place {
    free: u64,
    start: u64,
}

impl Serialize for Trace {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        struct Events<'a>(&'a Trace);

        impl Serialize for Events<'_> {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                let slices = self.0.placed().flat_map(|(step, rank, place)| self.0.slices(step, rank, place));
                serializer.collect_seq(self.0.names().chain(slices))
            }
        }

        let mut object = serializer.serialize_map(Some(1))?;
        object.serialize_entry("traceEvents", &Events(self))?;
        object.end()
    }
}

/// Ids count from 1, here and for threads, since Perfetto takes 0 for the kernel's idle task.
fn process_id(rank: usize) -> usize {
    rank.saturating_add(1)
}

impl Trace {
    fn names<'a>(&self) -> impl Iterator<Item = TraceEvent<'a>> {
        let mut buckets_by_rank = BTreeMap::new();
        for rank in self.steps.iter().flat_map(|step| &step.ranks) {
            let most = buckets_by_rank.entry(rank.rank).or_insert(0);
            *most = rank.buckets.len().max(*most);
        }
        buckets_by_rank.into_iter().flat_map(|(rank, buckets)| {
            let named =
                move |what, tid, name| TraceEvent::Name { name: what, pid: process_id(rank), tid, args: Name { name } };
            let own = [named("process_name", 1, format!("rank {rank}")), named("thread_name", 1, "backward".into())];
            own.into_iter().chain((0..buckets).map(move |at| named("thread_name", at + 2, format!("bucket {at}"))))
        })
    }

    /// Each rank's part of each step, with its place in time.
    fn placed(&self) -> impl Iterator<Item = (&StepRecord, &RankTiming, Place)> {
        // Of the step before: when each rank began it, and when it ended there.
        let mut before: Vec<(u64, u64)> = Vec::new();
        self.steps.iter().flat_map(move |step| {
            let offsets = starts_us(step);
            // The earliest rank follows its own interval; no rank may overlap its step before.
            let origin = (step.ranks.iter().zip(&offsets).zip(&before))
                .map(|((rank, &offset), &(began, ended))| {
                    let interval = rank.interval_us.filter(|_| offset == 0).unwrap_or(0);
                    began.saturating_add(interval).max(ended).saturating_sub(offset)
                })
                .max()
                .unwrap_or(0);
            let place = |(at, (rank, offset))| {
                let start = origin.saturating_add(offset);
                let free = before.get(at).map_or(0, |&(_, ended): &(u64, u64)| ended).min(start);
                (&**step, rank, Place { free, start })
            };
            let placed = Vec::from_iter(step.ranks.iter().zip(offsets).enumerate().map(place));
            let span = |&(_, rank, Place { start, .. }): &(_, &RankTiming, Place)| {
                (start, start.saturating_add(rank.backward_us).saturating_add(rank.exposed_us))
            };
            before = placed.iter().map(span).collect();
            placed
        })
    }

    fn slices<'a>(&'a self, step: &StepRecord, rank: &RankTiming, Place { free, start }: Place) -> Vec<TraceEvent<'a>> {
        let plain = Details { step: step.step, last_parameter: None, bytes_sent: None };
        // Only the total of the waits is known, so it is drawn just before backward, as far as there is room.
        let dur = rank.wait_before_us.min(start - free);
        let waited = TraceEvent::Slice {
            name: "waiting before backward",
            pid: process_id(rank.rank),
            tid: 1,
            ts: start - dur,
            dur,
            args: plain,
        };
        let mut slices = Vec::from_iter((dur > 0).then_some(waited));
        let mut add = |name, tid, from: u64, to: u64, args| {
            if to > from {
                let (pid, ts) = (process_id(rank.rank), start.saturating_add(from));
                slices.push(TraceEvent::Slice { name, pid, tid, ts, dur: to - from, args });
            }
        };
        add("backward", 1, 0, rank.backward_us, plain);
        add("exposed", 1, rank.backward_us, rank.backward_us.saturating_add(rank.exposed_us), plain);
        for (at, timing) in rank.buckets.iter().enumerate() {
            let bucket = self.plans.get(&step.plan_version).and_then(|plan| plan.buckets.get(at));
            let last =
                bucket.zip(timing.last_parameter).and_then(|(bucket, last)| bucket.parameters.get(last as usize));
            let filling = Details { last_parameter: last.map(String::as_str), ..plain };
            let transferring = Details { bytes_sent: Some(timing.bytes_sent), ..plain };
            add("filling", at + 2, timing.first_us, timing.ready_us, filling);
            add("queued", at + 2, timing.ready_us, timing.start_us, plain);
            add("waiting", at + 2, timing.start_us, timing.met_us, plain);
            add("transferring", at + 2, timing.met_us, timing.end_us, transferring);
        }
        slices
    }
}
