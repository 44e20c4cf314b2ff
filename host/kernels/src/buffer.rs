//! Heap bytes that any element type may be read from.
//!
//! Touching a fresh page costs more than the arithmetic on it, so the memory of large buffers is kept for later ones.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::sync::Mutex;

use memmap2::{Advice, MmapMut};

const HUGE_PAGE: usize = 2 << 20;
/// The allocator itself reuses what is smaller.
const LEAST_KEPT: usize = 64 << 10;
const MOST_KEPT_IN_ALL: usize = 512 << 20;
const MOST_BLOCKS_KEPT: usize = 256;

/// Oldest first. Nobody waits for this lock, since a forked child may have inherited it held.
static KEPT: Mutex<VecDeque<MmapMut>> = Mutex::new(VecDeque::new());

/// Bytes aligned for every [`DType`](crate::DType).
#[derive(Debug, Default)]
pub struct Buffer {
    words: Vec<u128>,
    /// Stands in for `words` in a large buffer.
    pages: Option<MmapMut>,
    len: usize,
}

impl Buffer {
    /// `len` zero bytes.
    pub fn zeroed(len: usize) -> Self {
        Self::of(len, (len >= LEAST_KEPT).then(|| fresh_pages(len)).flatten())
    }

    /// `len` bytes with any contents, for a caller that writes them all.
    pub fn scratch(len: usize) -> Self {
        // The next one is often a little longer, and pages that are never touched cost nothing.
        Self::of(len, (len >= LEAST_KEPT).then(|| kept_pages(len).or_else(|| fresh_pages(len + len / 8))).flatten())
    }

    fn of(len: usize, pages: Option<MmapMut>) -> Self {
        let words = if pages.is_some() { Vec::new() } else { vec![0; len.div_ceil(size_of::<u128>())] };
        Self { words, pages, len }
    }
}

impl From<&[u8]> for Buffer {
    fn from(bytes: &[u8]) -> Self {
        let mut buffer = Self::scratch(bytes.len());
        buffer.copy_from_slice(bytes);
        buffer
    }
}

fn fresh_pages(len: usize) -> Option<MmapMut> {
    if len < 2 * HUGE_PAGE {
        return MmapMut::map_anon(len).ok();
    }
    let pages = MmapMut::map_anon(len.next_multiple_of(HUGE_PAGE)).ok()?;
    let _small_ones_will_do = pages.advise(Advice::HugePage);
    Some(pages)
}

/// The best fit. If none fits, as much as is wanted is given back, so that keeping hardly raises the peak.
fn kept_pages(len: usize) -> Option<MmapMut> {
    let mut kept = KEPT.try_lock().ok()?;
    let fitting = (0..kept.len()).rev().filter(|&at| (len..=2 * len).contains(&kept[at].len()));
    if let Some(best) = fitting.min_by_key(|&at| kept[at].len()) {
        return kept.remove(best);
    }
    // Buffers that are used in turns, such as those of two tables, must not push each other out for ever.
    let surplus = kept.iter().map(|pages| pages.len()).sum::<usize>().saturating_sub(MOST_KEPT_IN_ALL / 8);
    give_back(&mut kept, surplus.min(len));
    None
}

fn give_back(kept: &mut VecDeque<MmapMut>, mut bytes: usize) {
    while (bytes > 0 || kept.len() > MOST_BLOCKS_KEPT)
        && let Some(oldest) = kept.pop_front()
    {
        bytes = bytes.saturating_sub(oldest.len());
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(pages) = self.pages.take()
            && let Ok(mut kept) = KEPT.try_lock()
        {
            kept.push_back(pages);
            let surplus = kept.iter().map(|pages| pages.len()).sum::<usize>().saturating_sub(MOST_KEPT_IN_ALL);
            give_back(&mut kept, surplus);
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.pages.as_deref().unwrap_or(bytemuck::cast_slice(&self.words))[..self.len]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.pages.as_deref_mut().unwrap_or(bytemuck::cast_slice_mut(&mut self.words))[..self.len]
    }
}
