//! Launches the kernels of kernels/dense.cu.

use bucketline_collectives::Result;
use bucketline_kernels::DType;
use bytemuck::{Pod, Zeroable};

use super::{blocks_for, launch, type_name};
use crate::driver::{Span, Stream, THREADS, Words};

const PIECES: usize = 128;
const GROUPS: usize = 4;
const FLAG_BITS: u32 = 24;
/// What a thread loads or stores at once.
pub const GROUP_BYTES: usize = 16;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct MoveArgs {
    pieces: [[u64; 3]; PIECES],
    block_ends: [u32; PIECES],
    piece_count: u64,
    multiplier: f64,
    divisor: f64,
    overflow_flags: u64,
}

/// What becomes of each value that is moved.
#[derive(Clone, Copy)]
pub struct Change<'a> {
    pub from: DType,
    pub to: DType,
    pub multiplier: f64,
    pub divisor: f64,
    /// A piece's word here is set if one of its results is infinite or NaN.
    pub overflows: Option<&'a Words>,
}

impl Change<'_> {
    pub const NONE: Self = Self::scaling(DType::U8, 1.0);

    pub const fn scaling(dtype: DType, multiplier: f64) -> Self {
        Self { from: dtype, to: dtype, multiplier, divisor: 1.0, overflows: None }
    }
}

pub struct Piece<'a> {
    /// None for zeros.
    pub source: Option<Span<'a>>,
    pub target: Span<'a>,
    /// The number of its word among the overflows.
    pub word: usize,
}

impl<'a> Piece<'a> {
    pub fn new(source: Span<'a>, target: Span<'a>) -> Self {
        Self { source: Some(source), target, word: 0 }
    }
}

/// Moves the values of each source into its target. Panics if their lengths do not fit.
pub fn move_values(stream: &Stream, change: Change<'_>, pieces: &[Piece<'_>]) -> Result<()> {
    let Change { from, to, multiplier, divisor, overflows } = change;
    let name = format!("move_{}_{}", type_name(from)?, type_name(to)?);
    let tile = THREADS * GROUPS * GROUP_BYTES / from.size().min(to.size());
    for batch in pieces.chunks(PIECES) {
        let (piece_count, overflow_flags) = (batch.len() as u64, overflows.map_or(0, |words| words.address_of(0)));
        let mut arguments = MoveArgs { piece_count, multiplier, divisor, overflow_flags, ..MoveArgs::zeroed() };
        let mut blocks = 0;
        for (at, &Piece { source, target, word }) in batch.iter().enumerate() {
            let count = target.len() / to.size();
            assert!(source.is_none_or(|source| source.len() == count * from.size()));
            assert!(word < 1 << FLAG_BITS && overflows.is_none_or(|words| words.address_of(word) != 0));
            blocks += count.div_ceil(tile);
            arguments.pieces[at] =
                [source.map_or(0, Span::address), target.address(), (count as u64) << FLAG_BITS | word as u64];
            arguments.block_ends[at] = blocks as u32;
        }
        // SAFETY: the struct mirrors the kernel's, and each piece's count is within both of its spans, and its
        // word among the overflows.
        unsafe { launch(stream, &name, blocks, &arguments) }?;
    }
    Ok(())
}

/// Sums `parts`, which holds several runs of the length of `target`, in order. Both are aligned to a group.
pub fn sum_parts(stream: &Stream, dtype: DType, parts: Span<'_>, divisor: usize, target: Span<'_>) -> Result<()> {
    let (groups, part_count) = (target.len() / GROUP_BYTES, parts.len() / target.len().max(1));
    let arguments = [parts.address(), part_count as u64, groups as u64, target.address(), (divisor as f64).to_bits()];
    // SAFETY: the words are those of `SumArgs`, and its counts come from the spans.
    unsafe { launch(stream, &format!("sum_parts_{}", type_name(dtype)?), blocks_for(groups), &arguments) }
}
