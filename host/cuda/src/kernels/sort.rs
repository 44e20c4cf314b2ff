//! Launches the kernels of kernels/sort.cu. Keys take 8 bytes; positions, counts and marks take 4.

use bucketline_collectives::{Error, Result};

use super::launch;
use crate::driver::{Memory, Span, Stream, THREADS};

pub const KEY: usize = size_of::<u64>();
pub const POSITION: usize = size_of::<u32>();
/// So that a position fits its 4 bytes.
pub const MAX_ENTRIES: usize = i32::MAX as usize;
const TILE_KEYS: usize = THREADS * 8;
const DIGIT_BITS: u32 = THREADS.ilog2();
/// A count for each digit.
const COUNTS: usize = THREADS * POSITION;

/// Keys in ascending order, each with the position that it had. Equal keys keep their order.
pub struct Sorted {
    pub(super) keys: Memory,
    pub(super) order: Memory,
}

/// Only the bits that a key below `limit` can have are looked at. `keys` has [`MAX_ENTRIES`] at most.
pub fn sort(stream: &Stream, keys: Span<'_>, limit: usize) -> Result<Sorted> {
    let count = keys.len() / KEY;
    let passes = (limit.saturating_sub(1).max(1).ilog2() + 1).div_ceil(DIGIT_BITS) as usize;
    let tiles = count.div_ceil(TILE_KEYS);
    let run_tiles = tiles.isqrt().max(1);
    let run_bytes = tiles.div_ceil(run_tiles) * COUNTS;
    let (tile_counts, run_counts) = (Memory::new(stream, tiles * COUNTS)?, Memory::zeroed(stream, passes * run_bytes)?);
    let room = || {
        Ok::<_, Error>(Sorted { keys: Memory::new(stream, keys.len())?, order: Memory::new(stream, count * POSITION)? })
    };
    let (mut done, mut next) = (room()?, room()?);
    for pass in 0..passes {
        let [keys, order] = if pass == 0 { [keys.address(), 0] } else { [done.keys.address(), done.order.address()] };
        #[rustfmt::skip]
        let arguments = [
            keys, order, next.keys.address(), next.order.address(), count as u64, pass as u64 * u64::from(DIGIT_BITS),
            tile_counts.address(), run_counts.address() + (pass * run_bytes) as u64, run_tiles as u64,
        ];
        for name in ["count_digits", "sort_by_digit"] {
            // SAFETY: the words are those of `SortArgs`, and the buffers have an element for each key, tile or run.
            unsafe { launch(stream, name, tiles, &arguments) }?;
        }
        (done, next) = (next, done);
    }
    Ok(done)
}

/// Some positions, in order.
pub struct Chosen {
    /// Has room for all that could have been chosen.
    pub(super) positions: Memory,
    /// Their number, as 4 bytes.
    pub count: Memory,
}

impl Sorted {
    /// Where each distinct key first stands.
    pub fn starts(&self, stream: &Stream) -> Result<Chosen> {
        list_marked(stream, self.keys.address(), 0, self.keys.span().len() / KEY)
    }
}

/// Where `marks` are not 0.
pub fn choose(stream: &Stream, marks: Span<'_>) -> Result<Chosen> {
    list_marked(stream, 0, marks.address(), marks.len() / POSITION)
}

fn list_marked(stream: &Stream, keys: u64, marks: u64, count: usize) -> Result<Chosen> {
    // Even with no position, a block has to write their number.
    let tiles = count.div_ceil(TILE_KEYS).max(1);
    let tile_counts = Memory::new(stream, tiles * POSITION)?;
    let chosen = Chosen { positions: Memory::new(stream, count * POSITION)?, count: Memory::new(stream, POSITION)? };
    let arguments =
        [keys, marks, count as u64, tile_counts.address(), chosen.positions.address(), chosen.count.address()];
    for name in ["count_marked", "list_marked"] {
        // SAFETY: the words are those of `MarkArgs`; both callers have `count` keys or marks, and there is room for
        // all.
        unsafe { launch(stream, name, tiles, &arguments) }?;
    }
    Ok(chosen)
}
