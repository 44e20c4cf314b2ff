//! What a model's policies have done: its swaps, its latest fault, and the guests' last lines.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use bucketline_core::{FaultRecord, LogRecord, MAX_SWAPS_KEPT, SwapRecord, SwapState};

use crate::analysis::FaultStatus;

const MAX_LOG_LINES_KEPT: usize = 256;

#[derive(Default)]
pub(crate) struct PolicyHistory {
    swaps: BTreeMap<u64, Arc<SwapRecord>>,
    log: VecDeque<Arc<LogRecord>>,
    /// The latest fault since a swap that somebody asked for, and how many in a row were that policy's.
    fault: Option<(Arc<FaultRecord>, u64)>,
    /// The latest entry since then that has a fault.
    fault_entry: Option<Arc<SwapRecord>>,
}

impl PolicyHistory {
    pub(crate) fn add_swap(&mut self, swap: Arc<SwapRecord>) {
        if swap.fault.is_some() {
            self.fault_entry = Some(Arc::clone(&swap));
        } else if swap.state == SwapState::Applied {
            (self.fault, self.fault_entry) = (None, None);
        }
        self.swaps.insert(swap.id, swap);
        if self.swaps.len() > MAX_SWAPS_KEPT {
            self.swaps.pop_first();
        }
    }

    pub(crate) fn add_fault(&mut self, fault: Arc<FaultRecord>) {
        let earlier = self.fault.take().filter(|(earlier, _)| earlier.policy == fault.policy);
        self.fault = Some((fault, earlier.map_or(1, |(_, count)| count + 1)));
    }

    pub(crate) fn fault(&self) -> Option<FaultStatus> {
        let (fault, count) = self.fault.as_ref()?;
        let is_same_policy = |entry: &&SwapRecord| entry.fault.as_ref().is_some_and(|own| own.policy == fault.policy);
        Some(FaultStatus::of(fault, *count, self.fault_entry.as_deref().filter(is_same_policy)))
    }

    pub(crate) fn add_line(&mut self, line: Arc<LogRecord>) {
        if self.log.len() == MAX_LOG_LINES_KEPT {
            self.log.pop_front();
        }
        self.log.push_back(line);
    }

    pub(crate) fn swaps(&self) -> Vec<Arc<SwapRecord>> {
        self.swaps.values().cloned().collect()
    }

    pub(crate) fn log(&self) -> Vec<Arc<LogRecord>> {
        self.log.iter().cloned().collect()
    }
}
