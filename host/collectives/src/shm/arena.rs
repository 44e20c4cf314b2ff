//! The memory of one rank's segments.
//!
//! A process may have only about 65,000 mappings, so the rank maps large *regions* of the shared file, and cuts a
//! *block* from one for each segment. When a segment is dropped, its block shrinks to the bytes that are still leased.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;

use parking_lot::Mutex;

use super::file::SharedFile;
use super::leases::Leases;
use super::mapping::{Mapping, PAGE};
use super::ranges::Ranges;
use super::snapshot::{Replacement, Snapshot};
use super::space::Space;
use crate::Result;
use crate::forks::InForks;

/// The least length of a region. Only what is used takes memory.
const REGION_BYTES: usize = 1 << 30;
/// Blocks start on a pair of cache lines, as processors fetch those together.
const ALIGNMENT: usize = 128;

pub struct Arena {
    _private_in_forks: InForks,
    state: Arc<Mutex<State>>,
}

/// Where a segment lies.
pub struct Block {
    id: u64,
    /// Of the whole region.
    pub mapping: Arc<Mapping>,
    /// The region's offset in the file.
    pub region: u64,
    /// Within the region.
    pub start: usize,
    pub leases: Arc<Leases>,
}

#[derive(Default)]
struct State {
    space: Space,
    /// By their offsets in the file.
    regions: BTreeMap<u64, Region>,
    blocks: BTreeMap<u64, Holding>,
    next_id: u64,
    /// The blocks without a segment that may have shrunk since the last trim.
    shrinking: BTreeSet<u64>,
    /// The regions without a segment that the other ranks have not been told of.
    retired: Vec<u64>,
}

struct Region {
    mapping: Arc<Mapping>,
    /// No block has ever reached beyond this.
    used: usize,
    /// How many lie in it; nothing once it is retired.
    segments: Option<usize>,
    /// From the last fork, and kept until the next trim: a DataLoader forks its workers in a row.
    snapshot: Option<Arc<Snapshot>>,
}

/// What a block holds of the file.
struct Holding {
    region: u64,
    start: usize,
    ranges: Vec<Range<u64>>,
    leases: Arc<Leases>,
}

impl Arena {
    /// It must be dropped before `file`.
    pub fn new(file: &SharedFile) -> Self {
        let (state, file) = (Arc::<Mutex<State>>::default(), file.as_fd().as_raw_fd());
        let shared = Arc::clone(&state);
        let prepare = move || {
            let replacements = shared.lock().prepare_fork(file);
            move || replacements.iter().for_each(Replacement::apply)
        };
        Self { _private_in_forks: InForks::prepare(prepare), state }
    }

    /// A block for a new segment. `claim` gives the offset of a new range of the file.
    pub fn take(&self, file: &SharedFile, len: usize, claim: impl Fn(u64) -> u64) -> Result<Block> {
        let (len, state) = (len.max(1).next_multiple_of(ALIGNMENT), &mut *self.state.lock());
        loop {
            if let Some(block) = state.cut(len) {
                return Ok(block);
            }
            // The page in between keeps a block from spanning two regions.
            let map = |len: usize| {
                let offset = claim((len + PAGE) as u64);
                Mapping::new(file, offset, len).map(|mapping| (offset, mapping))
            };
            // Under a limit on its address space, a process may have room for the block alone.
            let least = len.next_multiple_of(PAGE);
            let (offset, mapping) = map(least.max(REGION_BYTES)).or_else(|_| map(least))?;
            mapping.leave_out_of_core_dumps();
            state.space.grow(offset..offset + mapping.len() as u64);
            state.regions.insert(offset, Region { mapping: mapping.into(), used: 0, segments: None, snapshot: None });
        }
    }

    /// The segment of `block` has been dropped.
    pub fn end_segment(&self, block: &Block) {
        let mut state = self.state.lock();
        if let Some(Region { segments: Some(count), .. }) = state.regions.get_mut(&block.region) {
            *count -= 1;
        }
        state.shrinking.insert(block.id);
    }

    /// A lease has ended on a block that has no segment.
    pub fn end_lease(&self, block: &Block) {
        self.state.lock().shrinking.insert(block.id);
    }

    /// Its memory stays for new blocks until the next trim.
    pub fn free(&self, block: &Block) {
        let mut state = self.state.lock();
        state.forget(block).into_iter().for_each(|range| state.space.free(range));
    }

    pub fn free_at_once(&self, file: &SharedFile, block: &Block) {
        let mut state = self.state.lock();
        state.forget(block).into_iter().for_each(|range| file.release(state.space.free_at_once(range)));
    }

    /// Gives back the memory that no segment and no lease needs.
    pub fn trim(&self, file: &SharedFile) {
        let State { space, regions, blocks, shrinking, retired, .. } = &mut *self.state.lock();
        for id in std::mem::take(shrinking) {
            blocks.get_mut(&id).into_iter().for_each(|holding| holding.shrink(space));
        }
        // Under the lock, or another thread could take a range before its bytes were wiped.
        space.trim().into_iter().for_each(|range| file.release(range));
        for (&offset, region) in regions {
            region.snapshot = None;
            retired.extend(region.segments.take_if(|count| *count == 0).map(|_| offset));
        }
    }

    /// The regions that the other ranks can unmap.
    pub fn take_retired(&self) -> Vec<u64> {
        std::mem::take(&mut self.state.lock().retired)
    }
}

impl State {
    fn cut(&mut self, len: usize) -> Option<Block> {
        let offset = self.space.take(len as u64)?;
        let (&region, place) = self.regions.range_mut(..=offset).next_back()?;
        let (id, start, leases) = (self.next_id, (offset - region) as usize, Arc::<Leases>::default());
        self.next_id += 1;
        place.used = place.used.max((start + len).next_multiple_of(PAGE));
        *place.segments.get_or_insert(0) += 1;
        self.retired.retain(|&other| other != region);
        let ranges = std::iter::once(offset..offset + len as u64).collect();
        self.blocks.insert(id, Holding { region, start, ranges, leases: Arc::clone(&leases) });
        Some(Block { id, mapping: Arc::clone(&place.mapping), region, start, leases })
    }

    fn forget(&mut self, block: &Block) -> Vec<Range<u64>> {
        self.shrinking.remove(&block.id);
        self.blocks.remove(&block.id).map(|holding| holding.ranges).unwrap_or_default()
    }

    /// Copies the leased bytes, which are all that a child can reach of what the parent has written.
    fn prepare_fork(&mut self, file: RawFd) -> Vec<Replacement> {
        let mut leased: BTreeMap<u64, Vec<Range<usize>>> = BTreeMap::new();
        self.blocks.values().for_each(|holding| leased.entry(holding.region).or_default().extend(holding.leased()));
        let replace = |(&offset, region): (&u64, &mut Region)| {
            let earlier = region.snapshot.take().and_then(Arc::into_inner);
            let snapshot = earlier.filter(|each| each.len() == region.used).or_else(|| Snapshot::new(region.used));
            region.snapshot = snapshot.map(|mut snapshot| {
                snapshot.update(&region.mapping, &leased.remove(&offset).unwrap_or_default());
                Arc::new(snapshot)
            });
            let (original, snapshot) = (Arc::clone(&region.mapping), region.snapshot.clone());
            Replacement { original, len: region.used, snapshot, file, offset }
        };
        self.regions.iter_mut().map(replace).collect()
    }
}

impl Holding {
    /// Within the region.
    fn leased(&self) -> impl Iterator<Item = Range<usize>> {
        self.leases.alive().into_iter().map(|range| self.start + range.start..self.start + range.end)
    }

    fn shrink(&mut self, space: &mut Space) {
        let (mut kept, mut spare) = (Ranges::default(), Ranges::default());
        for range in self.leased() {
            let (start, end) = (range.start / ALIGNMENT * ALIGNMENT, range.end.next_multiple_of(ALIGNMENT));
            kept.add(self.region + start as u64..self.region + end as u64);
        }
        self.ranges.drain(..).for_each(|range| spare.add(range));
        kept.iter().for_each(|range| spare.remove(&range));
        spare.iter().for_each(|range| space.free(range));
        self.ranges = kept.iter().collect();
    }
}
