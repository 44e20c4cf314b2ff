//! Bytes that a policy's reduction has made, in main memory or on a device. They never change.

use std::ops::Range;
use std::sync::Arc;

use bucketline_collectives::Result;
use bucketline_cuda::{self as cuda, Gpu};
use bucketline_kernels::Buffer;
use bucketline_kernels::compress::Floats;

#[derive(Clone)]
pub enum Memory {
    Host(Arc<Buffer>),
    Device(Arc<cuda::Memory>, Arc<Gpu>),
}

/// Part of a [`Memory`], or else of the bucket that is being reduced.
#[derive(Clone)]
pub struct Bytes {
    pub memory: Option<Memory>,
    pub range: Range<usize>,
}

impl Memory {
    pub fn len(&self) -> usize {
        match self {
            Self::Host(buffer) => buffer.len(),
            Self::Device(memory, _) => memory.span().len(),
        }
    }

    /// The host waits for a device's.
    pub fn on_host(&self) -> Result<Arc<Buffer>> {
        match self {
            Self::Host(buffer) => Ok(Arc::clone(buffer)),
            Self::Device(memory, gpu) => gpu.download(&[memory.span()]).map(Arc::new),
        }
    }

    pub fn to_floats(&self) -> Result<Floats> {
        Ok(Floats::copy_of(bytemuck::cast_slice(&self.on_host()?)))
    }
}

impl From<Buffer> for Memory {
    fn from(buffer: Buffer) -> Self {
        Self::Host(Arc::new(buffer))
    }
}

impl From<Floats> for Memory {
    fn from(values: Floats) -> Self {
        values.into_buffer().into()
    }
}

impl Bytes {
    pub fn in_bucket(range: Range<usize>) -> Self {
        Self { memory: None, range }
    }

    /// `range` counts from its start.
    pub fn part(&self, range: Range<usize>) -> Self {
        Self { memory: self.memory.clone(), range: self.range.start + range.start..self.range.start + range.end }
    }

    /// Its memory, if it is all of that.
    pub fn whole(&self) -> Option<&Memory> {
        self.memory.as_ref().filter(|memory| memory.len() == self.range.len())
    }
}

impl From<Memory> for Bytes {
    fn from(memory: Memory) -> Self {
        Self { range: 0..memory.len(), memory: Some(memory) }
    }
}
