//! How one bucket is reduced.

use bucketline_collectives::SparseStrategy;
use bucketline_kernels::DType;
use serde::{Deserialize, Serialize};

/// What the ranks' gradients become.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Total {
    /// Their mean.
    #[default]
    Mean,
    /// Their sum.
    Sum,
}

/// What becomes of a step in which a custom guest fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Fallback {
    /// It is redone as a mean, and the guest is taken out.
    Mean,
    /// It is redone as a sum, and the guest is taken out.
    Sum,
    /// It raises on every rank.
    Raise,
}

/// How one bucket is reduced. The default is the lossless mean. The reducer validates a policy's recipes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Recipe {
    /// Mean or sum.
    pub total: Total,
    /// The float type that a dense bucket travels in, if not its own.
    pub wire: Option<DType>,
    /// Whether 16-bit values are summed in f32 and rounded once, and not after each rank.
    pub accumulate_f32: bool,
    /// A dense bucket is divided by this before it travels, and the result multiplied by it.
    pub predivide: f64,
    /// How a sparse bucket travels; if none is given, it is chosen in each step.
    pub sparse: Option<SparseStrategy>,
    /// If given, the guest's `encode` and `combine` reduce this dense bucket, and the fields above are ignored.
    pub custom: Option<Fallback>,
}

impl Default for Recipe {
    fn default() -> Self {
        Self { total: Total::Mean, wire: None, accumulate_f32: true, predivide: 1.0, sparse: None, custom: None }
    }
}
