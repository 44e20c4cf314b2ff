//! Records to publish.

use std::sync::Arc;

use bucketline_core::{
    BucketRecord, BucketTiming, DType, FaultRecord, Layout, LogLevel, LogRecord, PlanRecord, PolicyChoice, RankTiming,
    Recipe, StepRecord, SwapRecord, SwapState,
};
use bucketline_telemetry::Event;
use serde_json::json;

pub fn plan(version: u64) -> PlanRecord {
    let parameters = vec!["embedding.weight".into()];
    let bucket = BucketRecord {
        parameters,
        bytes: 4096,
        dtype: DType::F32,
        layout: Layout::Sparse,
        recipe: Recipe { accumulate_f32: Some(true), ..Recipe::default() },
        tail: false,
    };
    PlanRecord { version, bucketing: "size-cap".into(), reduction: "mean".into(), buckets: vec![bucket] }
}

pub fn step(step: u64, plan_version: u64, bucket_count: usize) -> Event {
    let buckets = vec![
        BucketTiming { ready_us: 10, start_us: 20, end_us: 50, bytes_sent: 64, ..Default::default() };
        bucket_count
    ];
    let ranks = vec![RankTiming { rank: 0, backward_us: 30, exposed_us: 20, buckets, ..Default::default() }];
    Event::Step(Arc::new(StepRecord { step, plan_version, ranks, ..StepRecord::default() }))
}

pub fn swap(id: u64, state: SwapState) -> Arc<SwapRecord> {
    let choice = PolicyChoice { name: "size-cap".into(), sha256: Some("ab12".into()), config: json!({"cap_mb": 5}) };
    Arc::new(SwapRecord {
        id,
        state,
        step: None,
        plan_version: None,
        bucketing: Some(choice),
        reduction: None,
        fault: None,
    })
}

pub fn fault() -> FaultRecord {
    FaultRecord { step: 7, rank: 2, policy: "mine".into(), error: "trap\n0: encode".into() }
}

pub fn log_line(text: &str) -> Event {
    Event::Log(Arc::new(LogRecord {
        step: 3,
        rank: 1,
        policy: "mine".into(),
        level: LogLevel::Warn,
        text: text.into(),
    }))
}
