//! NCCL's collectives on spans. Every rank must make the same ones, so an empty one is skipped by all.
#![allow(unsafe_code)]

use std::ffi::c_int;

use bucketline_collectives::{Error, Result};
use bucketline_kernels::{DType, Op};
use cudarc::nccl::sys::ncclComm_t;
use cudarc::nccl::sys::ncclDataType_t::{self, *};
use cudarc::nccl::sys::ncclRedOp_t::{self, ncclAvg, ncclMax, ncclMin, ncclProd, ncclSum};

use super::library::Nccl;
use crate::driver::{Span, Stream};

/// A reduction that NCCL has.
#[derive(Clone, Copy)]
pub struct Arithmetic {
    dtype: ncclDataType_t,
    op: ncclRedOp_t,
    element_bytes: usize,
}

impl Arithmetic {
    /// A mean is over all ranks. Booleans go as bytes, and complex numbers as their parts.
    pub fn new(op: Op, dtype: DType) -> Result<Self> {
        bucketline_kernels::Reduction::new(op, dtype)?;
        let lacking = || Error::Invalid(format!("NCCL has no {op} of {dtype}"));
        let nccl_op = match (op, dtype) {
            (Op::Sum | Op::Or, DType::Bool) | (Op::Max, _) => ncclMax,
            (Op::Product | Op::And, DType::Bool) | (Op::Min, _) => ncclMin,
            (Op::Sum, _) => ncclSum,
            (Op::Mean(_), _) => ncclAvg,
            (Op::Product, _) => ncclProd,
            (Op::And | Op::Or | Op::Xor, _) => return Err(lacking()),
        };
        let nccl_type = match dtype.real() {
            DType::F16 => ncclFloat16,
            DType::BF16 => ncclBfloat16,
            DType::F32 => ncclFloat32,
            DType::F64 => ncclFloat64,
            DType::I8 => ncclInt8,
            DType::I32 => ncclInt32,
            DType::I64 => ncclInt64,
            DType::U8 | DType::Bool => ncclUint8,
            DType::U32 => ncclUint32,
            DType::U64 => ncclUint64,
            _ => return Err(lacking()),
        };
        Ok(Self { dtype: nccl_type, op: nccl_op, element_bytes: dtype.real().size() })
    }
}

/// An open group of calls on one stream.
pub struct Calls<'a> {
    pub(super) nccl: &'static Nccl,
    pub(super) raw: ncclComm_t,
    pub(super) stream: &'a Stream,
}

impl Calls<'_> {
    fn unless_empty(&self, span: Span<'_>, call: impl FnOnce(&Nccl) -> c_int) -> Result<()> {
        if span.is_empty() { Ok(()) } else { self.nccl.check(call(self.nccl)) }
    }

    pub fn all_reduce(&self, how: Arithmetic, data: Span<'_>) -> Result<()> {
        let (at, count) = (data.address(), data.len() / how.element_bytes);
        // SAFETY: the communicator lives during the group, and the count comes from the span.
        self.unless_empty(data, |nccl| unsafe {
            (nccl.ncclAllReduce)(at, at, count, how.dtype, how.op, self.raw, self.stream.raw())
        })
    }

    /// On `root`, `output` must be as long as `input`; elsewhere it is not used.
    pub fn reduce(&self, how: Arithmetic, root: usize, input: Span<'_>, output: Span<'_>) -> Result<()> {
        let (from, to, count) = (input.address(), output.address(), input.len() / how.element_bytes);
        // SAFETY: as above, given the output's length.
        self.unless_empty(input, |nccl| unsafe {
            (nccl.ncclReduce)(from, to, count, how.dtype, how.op, root as c_int, self.raw, self.stream.raw())
        })
    }

    /// `inputs` must have the length of `output` for each rank.
    pub fn reduce_scatter(&self, how: Arithmetic, inputs: Span<'_>, output: Span<'_>) -> Result<()> {
        let (from, to, count) = (inputs.address(), output.address(), output.len() / how.element_bytes);
        // SAFETY: as above, given the inputs' length.
        self.unless_empty(output, |nccl| unsafe {
            (nccl.ncclReduceScatter)(from, to, count, how.dtype, how.op, self.raw, self.stream.raw())
        })
    }

    /// On `root`, `input` must be as long as `output`; elsewhere it is not used.
    pub fn broadcast(&self, root: usize, input: Span<'_>, output: Span<'_>) -> Result<()> {
        let (from, to) = (input.address(), output.address());
        // SAFETY: as for `all_reduce`, given the input's length.
        self.unless_empty(output, |nccl| unsafe {
            (nccl.ncclBroadcast)(from, to, output.len(), ncclUint8, root as c_int, self.raw, self.stream.raw())
        })
    }

    /// Fills each rank's part with that rank's `own`, which is as long, and is that very part or else apart from all.
    pub fn all_gather(&self, own: Span<'_>, parts: &[Span<'_>]) -> Result<()> {
        let Some(whole) = Span::joined(parts) else {
            return parts.iter().enumerate().try_for_each(|(root, &part)| self.broadcast(root, own, part));
        };
        // SAFETY: `whole` has the length of `own` for each rank.
        self.unless_empty(own, |nccl| unsafe {
            (nccl.ncclAllGather)(own.address(), whole.address(), own.len(), ncclUint8, self.raw, self.stream.raw())
        })
    }

    /// Sends `inputs[r]` to rank `r`, and receives `outputs[r]` from it.
    pub fn all_to_all(&self, inputs: &[Span<'_>], outputs: &[Span<'_>]) -> Result<()> {
        for (peer, (&input, &output)) in inputs.iter().zip(outputs).enumerate() {
            for (span, call) in [(input, self.nccl.ncclSend), (output, self.nccl.ncclRecv)] {
                // SAFETY: as for `all_reduce`.
                self.unless_empty(span, |_| unsafe {
                    call(span.address(), span.len(), ncclUint8, peer as c_int, self.raw, self.stream.raw())
                })?;
            }
        }
        Ok(())
    }
}
