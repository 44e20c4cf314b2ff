//! One bucket in one step: it is filled, and then reduced.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use bucketline_collectives::{self as collectives, Call, Channel, Coalesced, Lease, Segment, SharedPlan};
use bucketline_kernels::{Op, Reduction};
use serde::{Deserialize, Serialize};

use crate::plan::Bucket;
use crate::{BucketTiming, Error, Gradient, Layout, Parameter, Reduced, Result};

/// What all collectives of one step on one rank have in common.
#[derive(Clone, Copy)]
pub struct Context {
    pub step: u64,
    pub started: Instant,
    /// Whether this rank counts towards the mean's divisor; one that has run out of input may not.
    pub counts: bool,
}

impl Context {
    pub fn now_us(&self) -> u64 {
        self.started.elapsed().as_micros() as u64
    }
}

/// What a rank brings for one parameter. The greatest over the ranks decides.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Status {
    /// No new gradient. An older one that the rank kept still counts if another rank has a new one.
    Idle,
    Used,
    /// Not for this bucket: its layout differs, or backward did not get to the end.
    Withheld,
}

#[derive(Serialize, Deserialize)]
struct Note {
    statuses: Vec<Option<Status>>,
    counts: bool,
}

enum Load {
    Dense(Segment),
    Sparse(Vec<Coalesced>),
}

pub struct Filling {
    pub bucket: Arc<Bucket>,
    load: Load,
    statuses: Vec<Option<Status>>,
    missing: usize,
    ready_us: u64,
}

pub struct Outcome {
    pub timing: BucketTiming,
    pub segment: Option<Segment>,
    pub reduced: Vec<(usize, Reduced)>,
}

impl Filling {
    pub fn new(
        bucket: &Arc<Bucket>,
        parameters: &[Parameter],
        allocate: impl FnOnce(usize) -> collectives::Result<Segment>,
    ) -> Result<Self> {
        let shapes = bucket.members.iter().map(|member| &parameters[member.parameter].shape);
        let load = match bucket.layout {
            Layout::Dense => Load::Dense(allocate(bucket.bytes)?),
            Layout::Sparse => Load::Sparse(shapes.map(|shape| Coalesced::empty(bucket.dtype, shape)).collect()),
        };
        let missing = bucket.members.len();
        Ok(Self { bucket: Arc::clone(bucket), load, statuses: vec![None; missing], missing, ready_us: 0 })
    }

    pub fn is_full(&self) -> bool {
        self.missing == 0
    }

    /// The parameters that have not been put in.
    pub fn missing(&self) -> impl Iterator<Item = usize> {
        let members = self.bucket.members.iter().zip(&self.statuses);
        members.filter(|(_, status)| status.is_none()).map(|(member, _)| member.parameter)
    }

    /// Copies in the gradient of the member at `position`, replacing any before it. Returns false if its layout does
    /// not fit, in which case no rank reduces that parameter here.
    pub fn put(
        &mut self,
        position: usize,
        parameter: &Parameter,
        gradient: Option<Gradient<'_>>,
        is_new: bool,
        now_us: u64,
    ) -> Result<bool> {
        let range = self.bucket.members[position].range.clone();
        let mut status = if is_new && gradient.is_some() { Status::Used } else { Status::Idle };
        let misfit = || Error::Misuse(format!("the gradient of {} no longer has its type and shape", parameter.name));
        match (&mut self.load, gradient) {
            (Load::Dense(segment), None) => segment.bytes_mut()[range].fill(0),
            (Load::Dense(_), Some(Gradient::Dense(bytes))) if bytes.len() != range.len() => return Err(misfit()),
            (Load::Dense(segment), Some(Gradient::Dense(bytes))) => {
                // A gradient that is a view of the bucket is there already.
                if !std::ptr::eq(bytes, &segment.bytes()[range.clone()]) {
                    segment.bytes_mut()[range].copy_from_slice(bytes);
                }
            }
            (Load::Sparse(tables), None) => tables[position] = Coalesced::empty(parameter.dtype, &parameter.shape),
            (Load::Sparse(tables), Some(Gradient::Sparse(rows))) => {
                if (rows.dtype, rows.shape) != (parameter.dtype, &parameter.shape) {
                    return Err(misfit());
                }
                tables[position] = Coalesced::new(&format!("the gradient of {}", parameter.name), &rows);
            }
            _ => status = Status::Withheld,
        }
        self.missing -= usize::from(self.statuses[position].replace(status).is_none());
        self.ready_us = now_us;
        Ok(status != Status::Withheld)
    }

    pub fn withhold(&mut self) {
        self.statuses.fill(Some(Status::Withheld));
    }

    /// The place of the member at `position`, in a dense bucket.
    pub fn lease(&self, position: usize) -> Option<Lease> {
        let Load::Dense(segment) = &self.load else { return None };
        Some(segment.lease(self.bucket.members[position].range.clone()))
    }

    /// The collective.
    pub fn reduce(self, channel: &mut Channel, context: Context) -> collectives::Result<Outcome> {
        let Self { bucket, load, statuses, ready_us, .. } = self;
        let (start_us, sent_before) = (context.now_us(), channel.bytes_sent());
        let name = format!("step {}, {}, reduction", context.step, bucket.label);
        let (call, note) = (Call::named(&name), Note { statuses, counts: context.counts });
        let (segment, reduced) = match load {
            Load::Dense(mut segment) => {
                let reduced = reduce_dense(channel, call, &bucket, &mut segment, note)?;
                (Some(segment), reduced)
            }
            Load::Sparse(tables) => (None, reduce_sparse(channel, call, &bucket, &tables, &note)?),
        };
        let bytes_sent = channel.bytes_sent() - sent_before;
        Ok(Outcome {
            timing: BucketTiming { ready_us, start_us, end_us: context.now_us(), bytes_sent },
            segment,
            reduced,
        })
    }
}

/// The positions of the members that are to be reduced.
fn used(notes: &[Note]) -> impl Iterator<Item = usize> {
    let status = |note: &Note, position: usize| note.statuses[position].unwrap_or(Status::Withheld);
    (0..notes[0].statuses.len())
        .filter(move |&at| notes.iter().map(|note| status(note, at)).max() == Some(Status::Used))
}

fn mean(notes: &[Note]) -> Op {
    Op::mean_of(notes.iter().filter(|note| note.counts).count())
}

fn reduce_dense(
    channel: &mut Channel,
    call: Call<'_>,
    bucket: &Bucket,
    segment: &mut Segment,
    note: Note,
) -> collectives::Result<Vec<(usize, Reduced)>> {
    let decide = |notes: &[Note]| {
        // Neighbours are joined over the zeros between them, so that small gradients are shared out as one range.
        let mut ranges: Vec<Range<usize>> = Vec::new();
        let mut previous = None;
        for position in used(notes) {
            let range = &bucket.members[position].range;
            match ranges.last_mut() {
                Some(last) if previous == position.checked_sub(1) => last.end = range.end,
                _ => ranges.push(range.clone()),
            }
            previous = Some(position);
        }
        Ok(SharedPlan { reduction: Reduction::new(mean(notes), bucket.dtype)?, ranges })
    };
    let notes = channel.all_reduce_shared(call, segment, note, decide)?;
    let members = used(&notes).map(|position| &bucket.members[position]);
    Ok(members.map(|member| (member.parameter, Reduced::Dense(segment.lease(member.range.clone())))).collect())
}

fn reduce_sparse(
    channel: &mut Channel,
    call: Call<'_>,
    bucket: &Bucket,
    tables: &[Coalesced],
    note: &Note,
) -> collectives::Result<Vec<(usize, Reduced)>> {
    let notes = channel.gather_messages(call, note)?;
    let wanted: Vec<_> = used(&notes).map(|position| &tables[position]).collect();
    let results = channel.all_reduce_sparse(call, mean(&notes), &wanted, None)?;
    let parameters = used(&notes).map(|position| bucket.members[position].parameter);
    Ok(parameters.zip(results.into_iter().map(Reduced::Sparse)).collect())
}
