//! Tells the monitor and the process's log what guests wrote and how they failed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bucketline_core::{FaultRecord, LogLevel, LogLine, LogRecord, PlanRecord};
use bucketline_telemetry::{Event, Monitor};
use parking_lot::Mutex;

const LINES_IN_A_WINDOW: usize = 200;
const WINDOW: Duration = Duration::from_secs(10);

pub struct PolicyLog {
    pub monitor: Arc<Monitor>,
    /// When the window began, and the lines offered in it.
    window: Mutex<(Instant, usize)>,
}

impl PolicyLog {
    pub fn new() -> Self {
        Self { monitor: Arc::new(Monitor::new(PlanRecord::default())), window: Mutex::new((Instant::now(), 0)) }
    }

    pub fn write(&self, step: u64, rank: usize, policy: &str, lines: Vec<LogLine>) {
        for LogLine { level, text } in lines.into_iter().filter_map(|line| self.admit(line)) {
            let severity = match level {
                LogLevel::Debug => log::Level::Debug,
                LogLevel::Info => log::Level::Info,
                LogLevel::Warn => log::Level::Warn,
                LogLevel::Error => log::Level::Error,
            };
            log::log!(severity, "policy {policy} on rank {rank}: {text}");
            self.monitor.publish(Event::Log(Arc::new(LogRecord { step, rank, policy: policy.into(), level, text })));
        }
    }

    /// `outcome` says what becomes of the job.
    pub fn fault(&self, fault: &FaultRecord, outcome: &str) {
        let FaultRecord { step, rank, policy, error } = fault;
        log::error!("step {step}: the policy {policy} failed on rank {rank}; {outcome}. The cause: {error}");
        self.monitor.publish(Event::Fault(Arc::new(fault.clone())));
    }

    fn admit(&self, line: LogLine) -> Option<LogLine> {
        let (since, offered) = &mut *self.window.lock();
        if since.elapsed() > WINDOW {
            (*since, *offered) = (Instant::now(), 0);
        }
        *offered += 1;
        let notice = || {
            let text = format!("over {LINES_IN_A_WINDOW} lines in {} s; the rest are dropped", WINDOW.as_secs());
            LogLine { level: LogLevel::Info, text }
        };
        if *offered <= LINES_IN_A_WINDOW { Some(line) } else { (*offered == LINES_IN_A_WINDOW + 1).then(notice) }
    }
}
