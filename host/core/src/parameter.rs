//! What the reducer knows about a parameter.

use std::fmt;

use bucketline_kernels::DType;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Where a parameter lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Device {
    /// Main memory.
    Cpu,
    /// One of the model's CUDA devices, numbered from 0 alike on all ranks, whatever each rank's own ordinal for it.
    Cuda(usize),
}

/// Shown as PyTorch spells it.
impl fmt::Display for Device {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => formatter.write_str("cpu"),
            Self::Cuda(0) => formatter.write_str("cuda"),
            Self::Cuda(number) => write!(formatter, "cuda:{number}"),
        }
    }
}

/// How a gradient is stored. Dense is the greater, because it wins when ranks differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Layout {
    /// The rows that were touched, with their indices.
    Sparse,
    /// Every element.
    Dense,
}

impl fmt::Display for Layout {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(if *self == Self::Dense { "dense" } else { "sparse" })
    }
}

/// A parameter, as the trainer declares it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Parameter {
    /// Its name in the model.
    pub name: String,
    /// Its dimensions.
    pub shape: Vec<usize>,
    /// The type of its gradient.
    pub dtype: DType,
    /// Where it lives.
    pub device: Device,
    /// The layout of its gradient: the trainer's guess, until a step shows it.
    pub layout: Layout,
    /// Whether it takes a gradient now. A frozen parameter joins the plan with its first gradient.
    pub trainable: bool,
}

impl Parameter {
    /// Equal for parameters that may share a bucket.
    pub(crate) fn kind(&self) -> (Device, DType, Layout) {
        (self.device, self.dtype, self.layout)
    }

    /// The number of real values in its gradient when dense. A complex number is two.
    pub fn values(&self) -> usize {
        self.bytes() / self.dtype.real().size()
    }

    /// The size of its gradient when dense.
    pub fn bytes(&self) -> usize {
        self.shape.iter().fold(self.dtype.size(), |bytes, &length| bytes.saturating_mul(length))
    }
}
