//! A program as a policy writes it, and as it is once it has been checked.

use bucketline_kernels::compress::{Binary, Fold, Packing, Shape, Unary};
use serde::{Deserialize, Serialize};

/// An operation as a policy gives it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Instruction {
    /// Such as `quantize`.
    pub name: String,
    /// The positions of earlier instructions.
    pub inputs: Vec<u32>,
    /// Its sizes and constants.
    pub numbers: Vec<f64>,
    /// A state's name, a type or a fold.
    pub label: String,
}

/// How gathered values become one.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum RankFold {
    Mean,
    By(Binary),
}

/// What an operation does. The manual has the details.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Kind {
    Gradient,
    Constant(f32),
    Ranks,
    Noise,
    /// That of this position among the program's slots.
    State(usize),
    Binary(Binary),
    Unary(Unary),
    /// Over blocks of this length.
    Fold(Fold, usize),
    Spread(usize),
    Reshape,
    Transpose,
    /// A factor that `is_transposed` is read from the input of its `Transpose`, which then need not run.
    Matmul {
        is_transposed: [bool; 2],
    },
    Orthogonalize,
    Pack,
    Unpack,
    /// Exact, or by owner if its value is packed.
    AllSum {
        is_mean: bool,
    },
    Gather,
    FoldRanks(RankFold),
    Part(usize),
    Store(usize),
    /// Under the name at this position among the program's reports.
    Report(usize),
    Result,
    BetweenRanks,
}

/// An operation whose inputs are known to fit it.
#[derive(Clone, Debug)]
pub struct Operation {
    /// What it does.
    pub kind: Kind,
    /// The positions of earlier operations.
    pub inputs: Vec<usize>,
    /// That of its value, also while that is packed.
    pub shape: Shape,
    /// If its value is packed or gathered.
    pub packing: Option<Packing>,
    /// Whether its value has the same bits on all ranks.
    pub is_shared: bool,
    /// The last operation that reads it, or itself if it is an output. With none, it need not run.
    pub last_use: Option<usize>,
}

/// What a state is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SlotKind {
    /// Each rank has its own.
    Local,
    /// The same, and it holds gradient that has not been delivered.
    Residual,
    /// All ranks have the same.
    #[allow(missing_docs)]
    Shared { starts_as_noise: bool },
}

/// A state that lasts between steps.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slot {
    /// Unique in its program.
    pub name: String,
    /// What it is for.
    pub kind: SlotKind,
    /// Its number of values.
    pub len: usize,
}

impl Slot {
    /// The name of the state that a guest's `encode` keeps.
    pub const OF_CODEC: &str = "custom";
}

/// A program that cannot make the replicas differ, and stays within the limits.
#[derive(Clone, Debug, Default)]
pub struct Program {
    /// One for each instruction.
    pub operations: Vec<Operation>,
    /// Its states.
    pub slots: Vec<Slot>,
    /// The names of the scalars that it reports.
    pub reports: Vec<String>,
    /// Whether it must see each rank's own gradient, and not the sum of a host's.
    pub is_between_ranks: bool,
}

impl Kind {
    /// Whether it involves the other ranks.
    pub fn is_exchange(self) -> bool {
        matches!(self, Self::AllSum { .. } | Self::Gather)
    }
}
