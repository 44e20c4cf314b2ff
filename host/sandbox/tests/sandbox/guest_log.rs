//! A guest's log is kept for the taking, capped.

use bucketline_core::{LogLevel, LogLine};

use crate::support::{fault, misfit, uniform};

#[test]
fn lines_are_capped_until_they_are_taken_and_cleaned() {
    let mut policy = misfit("flood-log");
    for _ in 0..2 {
        assert_eq!(policy.plan(&uniform(1, 4)).unwrap(), [[0]]);
    }
    let lines = policy.take_log();
    assert_eq!(lines.len(), 65);
    assert_eq!(lines[0], LogLine { level: LogLevel::Info, text: format!("line 0 {}…", "€".repeat(339)) });
    assert_eq!(lines[64].text, "1936 more lines were dropped");
    assert_eq!(policy.take_log(), []);
}

#[test]
fn the_log_outlasts_a_fault() {
    let mut policy = misfit("trap");
    fault(&mut policy);
    let [line] = &policy.take_log()[..] else { panic!("expected one line") };
    assert!(line.level == LogLevel::Error && line.text.contains("told to trap"), "{line:?}");
}
