//! How one bucket is reduced.

use bucketline_kernels::compress::{GROUP, Packing, Rounding};
use bucketline_kernels::{DType, Op};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Device, Layout, Parameter};

/// What the ranks' gradients become.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Total {
    /// Their mean.
    #[default]
    Mean,
    /// Their sum.
    Sum,
}

/// What becomes of a step in which a custom guest fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Fallback {
    /// It is redone as a mean, and the guest is taken out.
    Mean,
    /// It is redone as a sum, and the guest is taken out.
    Sum,
    /// It raises on every rank.
    Raise,
}

/// How rows travel. All three give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum SparseStrategy {
    /// Every rank gets every rank's rows and merges them all.
    AllGather,
    /// Each rank merges one range of keys, and then all gather. It wins when many ranks touch the same rows.
    ByOwner,
    /// The whole table is summed, with a mask of the touched rows. It wins when most are touched.
    Dense,
}

/// How one bucket is reduced. The default is the lossless mean. The reducer validates a policy's recipes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Recipe {
    /// Mean or sum.
    pub total: Total,
    /// The float type that the values travel in, if not its own.
    #[schemars(with = "Option<String>")]
    pub wire: Option<DType>,
    /// Whether 16-bit values are summed in f32 and rounded once, and not after each rank. If a policy does not say,
    /// the plan has the default of the bucket's device.
    #[schemars(with = "bool")]
    pub accumulate_f32: Option<bool>,
    /// A dense bucket is divided by this before it travels, and the result multiplied by it.
    pub predivide: f64,
    /// How a sparse bucket travels; if none is given, it is chosen in each step.
    pub sparse: Option<SparseStrategy>,
    /// The bits that each value of a sparse bucket travels in, if it is quantised.
    #[serde(default)]
    pub sparse_bits: Option<u32>,
    /// If given, programs or the guest's `encode` and `combine` reduce this dense bucket, and this is their fallback.
    pub custom: Option<Fallback>,
}

impl Default for Recipe {
    fn default() -> Self {
        Self {
            total: Total::Mean,
            wire: None,
            accumulate_f32: None,
            predivide: 1.0,
            sparse: None,
            sparse_bits: None,
            custom: None,
        }
    }
}

impl Total {
    /// The operation for that many `ranks`.
    pub fn over(self, ranks: usize) -> Op {
        if self == Self::Mean { Op::mean_of(ranks) } else { Op::Sum }
    }
}

impl Recipe {
    /// Whether values travel as they are, and need no guest.
    pub fn is_plain(self) -> bool {
        self.wire.is_none() && self.predivide == 1.0 && self.custom.is_none()
    }

    /// The form that a sparse bucket's values travel in, unless they do so as they are.
    pub fn row_packing(self) -> Option<Packing> {
        let quantized = |bits| Packing::Quantize { bits: bits as usize, block: GROUP, rounding: Rounding::Nearest };
        self.sparse_bits.map(quantized).or(self.wire.map(Packing::Cast))
    }

    /// The nearest recipe that loses nothing and needs no guest.
    pub(crate) fn lossless(self) -> Self {
        let total = match self.custom {
            Some(Fallback::Sum) => Total::Sum,
            Some(Fallback::Mean | Fallback::Raise) => Total::Mean,
            None => self.total,
        };
        Self { total, ..Self::default() }
    }

    /// With its default filled in, for a bucket of that `layout` that starts with `first`. On CUDA a sum in f32 needs an
    /// all-to-all, which loads the network several times as much as NCCL's all-reduce.
    pub(crate) fn settled(self, first: &Parameter, layout: Layout) -> Self {
        let is_16_bit = self.wire.unwrap_or(first.dtype.real()).size() == 2;
        let is_summed_by_nccl = first.device != Device::Cpu && layout == Layout::Dense && self.custom.is_none();
        Self { accumulate_f32: self.accumulate_f32.or(Some(!(is_16_bit && is_summed_by_nccl))), ..self }
    }

    /// Whether 16-bit values are rounded after each rank's are added.
    pub(crate) fn rounds_each(self) -> bool {
        self.accumulate_f32 == Some(false)
    }

    /// The recipe for a bucket of that type and layout, without what has no effect there, or what is wrong with it.
    pub(crate) fn checked(self, dtype: DType, layout: Layout) -> Result<Self, String> {
        let is_float_type = |wire: DType| wire.is_float() && wire.real() == wire;
        if let Some(wire) = self.wire.filter(|&wire| !is_float_type(wire) && self.custom.is_none()) {
            Err(format!("the wire type must be float16, bfloat16, float32 or float64, not {wire}"))
        } else if layout == Layout::Sparse {
            self.checked_for_rows(dtype)
        } else if self.custom.is_some() {
            Ok(Self { custom: self.custom, ..self.lossless() })
        } else if !(self.predivide as f32).is_normal() || self.predivide < 0.0 {
            Err(format!("the pre-divide factor must be a positive float32, not {}", self.predivide))
        } else {
            Ok(Self { wire: self.wire.filter(|&wire| wire != dtype.real()), sparse: None, sparse_bits: None, ..self })
        }
    }

    fn checked_for_rows(self, dtype: DType) -> Result<Self, String> {
        // A rank's summed rows are at least float32.
        let wire = self.wire.filter(|wire| wire.size() < dtype.real().accumulator().size());
        let recipe = Self { wire, accumulate_f32: None, ..self };
        if self.predivide != 1.0 || self.custom.is_some() {
            Err("a sparse bucket can have neither a pre-divide factor nor a custom reduction".into())
        } else if wire.is_some() && self.sparse_bits.is_some() {
            Err("a sparse bucket's values travel either in a float type or in some bits".into())
        } else if let Some(bits) = self.sparse_bits.filter(|bits| !(2..=8).contains(bits)) {
            Err(format!("a sparse bucket's values travel in 2 to 8 bits, not {bits}"))
        } else if recipe.row_packing().is_some() && self.sparse.is_some_and(|way| way != SparseStrategy::AllGather) {
            Err("a sparse bucket whose values are cast or quantised travels by all-gather".into())
        } else {
            Ok(recipe)
        }
    }
}
