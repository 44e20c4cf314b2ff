//! The lines of a record. Files of every released version must open, so only optional fields may be added.

use std::collections::BTreeMap;
use std::sync::Arc;

use bucketline_core::{
    DType, FaultRecord, Gap, GroupTiming, Incident, JobRecord, Layout, LogRecord, Parameter, PlanRecord, RankTiming,
    StepRecord, SwapRecord,
};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::row::Row;
use crate::event::Event;

pub(super) const VERSION: u64 = 1;

#[derive(Serialize, Deserialize)]
pub(super) struct Header {
    version: u64,
    pub(super) model: String,
    pub(super) parameters: Vec<Declared>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Declared {
    pub(super) name: String,
    shape: Vec<usize>,
    dtype: DType,
    pub(super) layout: Layout,
}

impl Header {
    pub(super) fn new(model: &str, parameters: impl IntoIterator<Item = Parameter>) -> Self {
        let declared = |Parameter { name, shape, dtype, layout, .. }| Declared { name, shape, dtype, layout };
        Self { version: VERSION, model: model.into(), parameters: parameters.into_iter().map(declared).collect() }
    }
}

/// Written as an object with one key.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Line {
    BucketlineRecord(Header),
    Job(Arc<JobRecord>),
    Plan(Arc<PlanRecord>),
    Step(StepLine),
    Swap(Arc<SwapRecord>),
    Incident(Arc<Incident>),
    Fault(Arc<FaultRecord>),
    Log(Arc<LogRecord>),
    Skipped { step: u64 },
    Lost { events: u64 },
    Failure { cause: String },
    End {},
}

impl Line {
    /// `None` for a line that a later release added.
    pub(super) fn parse(text: &[u8]) -> serde_json::Result<Option<Self>> {
        #[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
        #[serde(field_identifier, rename_all = "snake_case")]
        enum Key {
            BucketlineRecord,
            Job,
            Plan,
            Step,
            Swap,
            Incident,
            Fault,
            Log,
            Skipped,
            Lost,
            Failure,
            End,
            #[serde(other)]
            Unknown,
        }

        serde_json::from_slice(text).map(Some).or_else(|error| {
            let keys = serde_json::from_slice::<BTreeMap<Key, IgnoredAny>>(text);
            if keys.is_ok_and(|keys| keys.keys().eq([&Key::Unknown])) { Ok(None) } else { Err(error) }
        })
    }
}

impl From<Event> for Line {
    fn from(event: Event) -> Self {
        match event {
            Event::Plan(plan) => Self::Plan(plan),
            Event::Step(step) => Self::Step(StepLine::from(&*step)),
            Event::Swap(swap) => Self::Swap(swap),
            Event::Skipped(step) => Self::Skipped { step },
            Event::Incident(incident) => Self::Incident(incident),
            Event::Fault(fault) => Self::Fault(fault),
            Event::Log(line) => Self::Log(line),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct StepLine {
    step: u64,
    plan_version: u64,
    loss_scale: Option<f32>,
    ended_unix_us: Option<u64>,
    ranks: Vec<RankLine>,
}

#[derive(Serialize, Deserialize)]
struct RankLine {
    rank: usize,
    interval_us: Option<u64>,
    #[serde(default)]
    wait_before_us: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    unseen_collectives: u32,
    #[serde(skip_serializing_if = "is_default")]
    idle_us: Option<u64>,
    backward_us: u64,
    exposed_us: u64,
    longest_gap: Option<Gap>,
    #[serde(default, skip_serializing_if = "is_default")]
    next_gaps: Vec<Gap>,
    overflowed: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    skipped_batch: bool,
    buckets: Vec<Row>,
    #[serde(default, skip_serializing_if = "is_default")]
    groups: Vec<GroupTiming>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl From<&StepRecord> for StepLine {
    fn from(step: &StepRecord) -> Self {
        let rank = |rank: &RankTiming| RankLine {
            rank: rank.rank,
            interval_us: rank.interval_us,
            wait_before_us: rank.wait_before_us,
            unseen_collectives: rank.unseen_collectives,
            idle_us: rank.idle_us,
            backward_us: rank.backward_us,
            exposed_us: rank.exposed_us,
            longest_gap: rank.longest_gap.clone(),
            next_gaps: rank.next_gaps.clone(),
            overflowed: rank.overflowed,
            skipped_batch: rank.skipped_batch,
            buckets: rank.buckets.iter().copied().map(Row).collect(),
            groups: rank.groups.clone(),
        };
        let ranks = step.ranks.iter().map(rank).collect();
        let StepRecord { step, plan_version, loss_scale, ended_unix_us, .. } = *step;
        Self { step, plan_version, loss_scale, ended_unix_us, ranks }
    }
}

impl From<StepLine> for StepRecord {
    fn from(StepLine { step, plan_version, loss_scale, ended_unix_us, ranks }: StepLine) -> Self {
        let rank = |line: RankLine| RankTiming {
            rank: line.rank,
            interval_us: line.interval_us,
            wait_before_us: line.wait_before_us,
            unseen_collectives: line.unseen_collectives,
            idle_us: line.idle_us,
            backward_us: line.backward_us,
            exposed_us: line.exposed_us,
            longest_gap: line.longest_gap,
            next_gaps: line.next_gaps,
            overflowed: line.overflowed,
            skipped_batch: line.skipped_batch,
            buckets: line.buckets.into_iter().map(|Row(timing)| timing).collect(),
            groups: line.groups,
        };
        Self { step, plan_version, loss_scale, ended_unix_us, ranks: ranks.into_iter().map(rank).collect() }
    }
}
