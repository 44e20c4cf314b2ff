//! Launches the kernels of kernels/dense.cu.

use bucketline_collectives::Result;
use bucketline_kernels::DType;
use bytemuck::{Pod, Zeroable};

use super::{address_of, blocks_for, launch, type_name};
use crate::driver::{Flag, Span, Stream, THREADS};

const PIECES: usize = 128;
const GROUPS: usize = 4;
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
    overflow_flag: u64,
}

/// What becomes of each value that is moved.
#[derive(Clone, Copy)]
pub struct Change<'a> {
    pub from: DType,
    pub to: DType,
    pub multiplier: f64,
    pub divisor: f64,
    /// Is set if a result is infinite or NaN.
    pub overflow: Option<&'a Flag>,
}

impl Change<'_> {
    pub const NONE: Self = Self { from: DType::U8, to: DType::U8, multiplier: 1.0, divisor: 1.0, overflow: None };
}

/// Moves the values of each source into its target, or zeros if it has none. Panics if their lengths do not fit.
pub fn move_values(stream: &Stream, change: Change<'_>, pieces: &[(Option<Span<'_>>, Span<'_>)]) -> Result<()> {
    let Change { from, to, multiplier, divisor, overflow } = change;
    let name = format!("move_{}_{}", type_name(from)?, type_name(to)?);
    let tile = THREADS * GROUPS * GROUP_BYTES / from.size().min(to.size());
    for batch in pieces.chunks(PIECES) {
        let (piece_count, overflow_flag) = (batch.len() as u64, address_of(overflow));
        let mut arguments = MoveArgs { piece_count, multiplier, divisor, overflow_flag, ..MoveArgs::zeroed() };
        let mut blocks = 0;
        for (at, (source, target)) in batch.iter().enumerate() {
            let count = target.len() / to.size();
            assert!(source.is_none_or(|source| source.len() == count * from.size()));
            blocks += count.div_ceil(tile);
            arguments.pieces[at] = [source.map_or(0, Span::address), target.address(), count as u64];
            arguments.block_ends[at] = blocks as u32;
        }
        // SAFETY: the struct mirrors the kernel's, and each piece's count is within both of its spans.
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
