//! The lines of a record. Files of every released version must open, so only optional fields may be added.

use std::collections::BTreeMap;
use std::sync::Arc;

use bucketline_core::{
    DType, FaultRecord, Gap, Layout, LogRecord, Parameter, PlanRecord, RankTiming, StepRecord, SwapRecord,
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
    Plan(Arc<PlanRecord>),
    Step(StepLine),
    Swap(Arc<SwapRecord>),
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
            Plan,
            Step,
            Swap,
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
    ranks: Vec<RankLine>,
}

#[derive(Serialize, Deserialize)]
struct RankLine {
    rank: usize,
    interval_us: Option<u64>,
    backward_us: u64,
    exposed_us: u64,
    longest_gap: Option<Gap>,
    overflowed: bool,
    buckets: Vec<Row>,
}

impl From<&StepRecord> for StepLine {
    fn from(step: &StepRecord) -> Self {
        let rank = |rank: &RankTiming| RankLine {
            rank: rank.rank,
            interval_us: rank.interval_us,
            backward_us: rank.backward_us,
            exposed_us: rank.exposed_us,
            longest_gap: rank.longest_gap.clone(),
            overflowed: rank.overflowed,
            buckets: rank.buckets.iter().copied().map(Row).collect(),
        };
        let ranks = step.ranks.iter().map(rank).collect();
        Self { step: step.step, plan_version: step.plan_version, loss_scale: step.loss_scale, ranks }
    }
}

impl From<StepLine> for StepRecord {
    fn from(StepLine { step, plan_version, loss_scale, ranks }: StepLine) -> Self {
        let rank = |RankLine { rank, interval_us, backward_us, exposed_us, longest_gap, overflowed, buckets }| {
            let buckets = buckets.into_iter().map(|Row(timing)| timing).collect();
            RankTiming { rank, interval_us, backward_us, exposed_us, longest_gap, overflowed, buckets }
        };
        Self { step, plan_version, loss_scale, ranks: ranks.into_iter().map(rank).collect() }
    }
}
