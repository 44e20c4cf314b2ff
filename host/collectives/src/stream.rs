//! Treats a list of slices as one run of bytes, which is what coalesces many tensors into few rounds.

use std::collections::VecDeque;

/// Bytes to send.
#[derive(Default)]
pub struct Source<'a>(VecDeque<&'a [u8]>);

/// Room for bytes to receive.
#[derive(Default)]
pub struct Sink<'a>(VecDeque<&'a mut [u8]>);

impl<'a> Source<'a> {
    /// Sends `parts` end to end.
    pub fn new(parts: impl IntoIterator<Item = &'a [u8]>) -> Self {
        Self(parts.into_iter().collect())
    }

    pub(crate) fn len(&self) -> usize {
        self.0.iter().map(|part| part.len()).sum()
    }

    /// Copies the next bytes into `slot`, until either runs out.
    pub(crate) fn copy_to(&mut self, mut slot: &mut [u8]) {
        while let Some(part) = self.0.pop_front() {
            let (now, later) = part.split_at(part.len().min(slot.len()));
            let (filled, rest) = slot.split_at_mut(now.len());
            filled.copy_from_slice(now);
            slot = rest;
            if !later.is_empty() {
                return self.0.push_front(later);
            }
        }
    }
}

impl<'a> Sink<'a> {
    /// Fills `parts` one after another.
    pub fn new(parts: impl IntoIterator<Item = &'a mut [u8]>) -> Self {
        Self(parts.into_iter().collect())
    }

    pub(crate) fn len(&self) -> usize {
        self.0.iter().map(|part| part.len()).sum()
    }

    /// Takes the next bytes from `slot`, until either runs out.
    pub(crate) fn fill(&mut self, mut slot: &[u8]) {
        while let Some(part) = self.0.pop_front() {
            let (now, later) = part.split_at_mut(part.len().min(slot.len()));
            let (taken, rest) = slot.split_at(now.len());
            now.copy_from_slice(taken);
            slot = rest;
            if !later.is_empty() {
                return self.0.push_front(later);
            }
        }
    }
}
