//! A buffer of f32.

use std::ops::{Deref, DerefMut};

use crate::Buffer;

/// Its memory is kept for later ones, as a [`Buffer`]'s is.
#[derive(Debug)]
pub struct Floats(Buffer);

impl Floats {
    /// `len` zeros.
    pub fn zeroed(len: usize) -> Self {
        Self(Buffer::zeroed(len * size_of::<f32>()))
    }

    /// `len` values, all of which `fill` must write.
    pub fn filled(len: usize, fill: impl FnOnce(&mut [f32])) -> Self {
        let mut floats = Self(Buffer::scratch(len * size_of::<f32>()));
        fill(&mut floats);
        floats
    }

    /// A copy of `values`.
    pub fn copy_of(values: &[f32]) -> Self {
        Self::filled(values.len(), |copy| copy.copy_from_slice(values))
    }

    /// Its bytes.
    pub fn into_buffer(self) -> Buffer {
        self.0
    }
}

impl Deref for Floats {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        bytemuck::cast_slice(&self.0)
    }
}

impl DerefMut for Floats {
    fn deref_mut(&mut self) -> &mut [f32] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}
