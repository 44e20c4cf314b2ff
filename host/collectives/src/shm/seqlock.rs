//! A few bytes in shared memory that are read whole or not at all.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

#[repr(C)]
pub struct SeqLock<const WORDS: usize> {
    /// Odd while it is being written.
    version: AtomicU64,
    len: AtomicU64,
    words: [AtomicU64; WORDS],
}

impl<const WORDS: usize> SeqLock<WORDS> {
    /// For use by one writer. What does not fit is cut off.
    pub fn replace(&self, bytes: &[u8]) {
        if !bytes.is_empty() || self.len.load(SeqCst) != 0 {
            self.version.fetch_add(1, SeqCst);
            self.fill(bytes);
        }
    }

    /// For use by many writers, of whom the first counts.
    pub fn write_once(&self, bytes: &[u8]) {
        if !bytes.is_empty() && self.version.compare_exchange(0, 1, SeqCst, SeqCst).is_ok() {
            self.fill(bytes);
        }
    }

    fn fill(&self, bytes: &[u8]) {
        for (word, bytes) in self.words.iter().zip(bytes.chunks(8)) {
            let mut padded = [0; 8];
            padded[..bytes.len()].copy_from_slice(bytes);
            word.store(u64::from_le_bytes(padded), SeqCst);
        }
        self.len.store(bytes.len() as u64, SeqCst);
        self.version.fetch_add(1, SeqCst);
    }

    /// Empty if it is being written.
    pub fn read(&self) -> Vec<u8> {
        let (version, len) = (self.version.load(SeqCst), self.len.load(SeqCst) as usize);
        if len == 0 || version % 2 == 1 {
            return Vec::new();
        }
        let bytes = self.words.iter().flat_map(|word| word.load(SeqCst).to_le_bytes()).take(len).collect();
        if self.version.load(SeqCst) == version { bytes } else { Vec::new() }
    }
}
