//! A run's figures and findings as JSON, for readers without the HTTP API.

use std::path::Path;

use serde_json::json;

use crate::analysis::{Run, SUMMARY_STEPS, Summary};
use crate::archive::{Archive, Window};
use crate::error::RecordError;
use crate::monitor::Monitor;
use crate::record::Record;

/// The HTTP API's summary of the latest steps, with its status under the further key `status`. Before the first step,
/// `steps` is 0. The figures cover the ranks whose timings `monitor` was given.
pub fn summary_json(monitor: &Monitor) -> String {
    let archive = monitor.archive();
    // Only a record's file can fail to be read.
    let summary =
        latest_summary(&*archive).unwrap_or_else(|_| Summary::of(Run::default(), &archive.latest_plan(), &[], &[]));
    let mut summary = json!(summary);
    summary["status"] = json!(archive.status());
    summary.to_string()
}

/// An object with the record's `model`, and its `summary`, `status`, `plan` and `history` as the HTTP API gives them.
pub fn record_report_json(path: &Path) -> Result<String, RecordError> {
    let record = Record::open(path)?;
    let summary = latest_summary(&record)?;
    let report = json!({
        "model": {"name": record.model(), "record": true, "ended": record.is_closed()},
        "plan": record.plan(summary.plan_version)?.unwrap_or_else(|| record.latest_plan()),
        "summary": summary,
        "status": record.status(),
        "history": record.ticks(Window { last: SUMMARY_STEPS, until: u64::MAX })?,
    });
    Ok(report.to_string())
}

fn latest_summary(archive: &dyn Archive) -> Result<Summary, RecordError> {
    let summary = archive.latest_summary(u64::MAX)?;
    Ok(summary.unwrap_or_else(|| Summary::of(Run::default(), &archive.latest_plan(), &[], &[])))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use bucketline_core::{PlanRecord, RankTiming, StepRecord};
    use serde_json::{Value, json};

    use super::{Monitor, summary_json};
    use crate::event::Event;

    #[test]
    fn a_monitor_is_summed_up_without_a_server() {
        let monitor = Monitor::new(PlanRecord::default());
        let summary = || serde_json::from_str::<Value>(&summary_json(&monitor)).unwrap();
        assert_eq!([&summary()["steps"], &summary()["exposed_share"]], [&json!(0), &Value::Null]);

        let rank = RankTiming { interval_us: Some(1000), backward_us: 500, exposed_us: 250, ..RankTiming::default() };
        for step in 0..3 {
            monitor.publish(Event::Step(Arc::new(StepRecord {
                step,
                ranks: vec![rank.clone()],
                ..Default::default()
            })));
        }
        monitor.health().fail("It broke.".into());
        monitor.health().fail("So did the rest.".into());
        assert_eq!([&summary()["steps"], &summary()["exposed_share"]], [&json!(3), &json!(0.25)]);
        assert_eq!(summary()["status"]["failure"], "It broke.");
    }
}
