//! Heap bytes that any element type may be read from.

use std::ops::{Deref, DerefMut};

use memmap2::{Advice, MmapMut};

const HUGE_PAGE: usize = 2 << 20;

/// Bytes aligned for every [`DType`](crate::DType).
#[derive(Debug, Default)]
pub struct Buffer {
    words: Vec<u128>,
    /// Stands in for `words` in a large buffer, where a fault for each small page would cost more than the arithmetic.
    huge_pages: Option<MmapMut>,
    len: usize,
}

impl Buffer {
    /// `len` zero bytes.
    pub fn zeroed(len: usize) -> Self {
        let mapped = (len >= 2 * HUGE_PAGE).then(|| MmapMut::map_anon(len.next_multiple_of(HUGE_PAGE)).ok()).flatten();
        let huge_pages = mapped.filter(|pages| pages.advise(Advice::HugePage).is_ok());
        let words = if huge_pages.is_some() { Vec::new() } else { vec![0; len.div_ceil(size_of::<u128>())] };
        Self { words, huge_pages, len }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.huge_pages.as_deref().unwrap_or(bytemuck::cast_slice(&self.words))[..self.len]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.huge_pages.as_deref_mut().unwrap_or(bytemuck::cast_slice_mut(&mut self.words))[..self.len]
    }
}
