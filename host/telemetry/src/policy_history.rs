//! What a model's policies have done: its swaps, and the guests' last lines.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use bucketline_core::{LogRecord, MAX_SWAPS_KEPT, SwapRecord};

const MAX_LOG_LINES_KEPT: usize = 256;

#[derive(Default)]
pub(crate) struct PolicyHistory {
    swaps: BTreeMap<u64, Arc<SwapRecord>>,
    log: VecDeque<Arc<LogRecord>>,
}

impl PolicyHistory {
    pub(crate) fn add_swap(&mut self, swap: Arc<SwapRecord>) {
        self.swaps.insert(swap.id, swap);
        if self.swaps.len() > MAX_SWAPS_KEPT {
            self.swaps.pop_first();
        }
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
