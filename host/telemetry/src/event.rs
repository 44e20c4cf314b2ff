//! What a monitor is told.

use std::sync::Arc;

use bucketline_core::{FaultRecord, Incident, LogRecord, PlanRecord, StepRecord, SwapRecord};

/// Something that happened to a model.
#[derive(Clone, Debug)]
pub enum Event {
    /// A new plan holds. It comes before the first step that runs under it.
    Plan(Arc<PlanRecord>),
    /// A step ended. With buckets on a CUDA device this comes a step or more late, and so maybe after a newer plan.
    Step(Arc<StepRecord>),
    /// An entry of the history is new, or has changed its state.
    Swap(Arc<SwapRecord>),
    /// The optimizer did not take the step of this number, as a loss scaler found an overflow.
    Skipped(u64),
    /// Something went wrong with the gradients or the weights.
    Incident(Arc<Incident>),
    /// A policy failed.
    Fault(Arc<FaultRecord>),
    /// A guest wrote a line.
    Log(Arc<LogRecord>),
}
