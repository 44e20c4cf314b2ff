//! The reducer's side of the contract with a bucketing policy.

use crate::Parameter;

/// A parameter that a policy must place, with what the steps so far showed about it.
#[derive(Clone, Debug)]
pub struct ParameterFacts {
    /// The parameter.
    pub parameter: Parameter,
    /// When its gradient was complete, from the start of backward; unknown before the first step.
    pub arrival_us: Option<u64>,
}

/// Everything that a policy is told.
#[derive(Clone, Debug)]
pub struct ModelFacts {
    /// The parameters to place, in the order in which their gradients arrive.
    pub parameters: Vec<ParameterFacts>,
    /// The number of ranks.
    pub ranks: usize,
    /// The number of hosts that they run on.
    pub hosts: usize,
}

/// Why a policy gave no plan.
#[derive(Clone, Debug, thiserror::Error)]
pub enum PolicyError {
    /// The policy answered with an error of its own.
    #[error("it refused: {0}")]
    Refused(String),
    /// The policy trapped or ran into a limit.
    #[error("it faulted: {0}")]
    Fault(String),
}

/// Decides which parameters share a bucket, and the order of the buckets. Runs on rank 0 alone.
pub trait Bucketing: Send {
    /// The name shown in plans and errors.
    fn name(&self) -> &str;

    /// The buckets in launch order, each as positions in `model.parameters`. The reducer validates them.
    fn plan(&mut self, model: &ModelFacts) -> Result<Vec<Vec<usize>>, PolicyError>;
}
