//! Flags between kernels and the host.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use super::sys;
use bucketline_collectives::{Error, Result};
use parking_lot::Mutex;

use super::{Context, pinned};

/// A word that kernels and the host can both set and read, with no copy.
#[derive(Clone)]
pub struct Flag(Arc<Place>);

/// Is never unpinned, so a kernel that is late does no harm.
struct Place {
    word: &'static AtomicU32,
    address: u64,
    context: &'static Context,
}

impl Drop for Place {
    fn drop(&mut self) {
        // A forked child may have inherited the lock held.
        if !self.context.is_inherited() {
            FREE.lock().push_back((self.word, self.address));
        }
    }
}

/// Freed places are taken oldest first, and only while this many are free, so kernels are long done with them.
const FREE_AT_LEAST: usize = 4096;

static FREE: Mutex<VecDeque<(&'static AtomicU32, u64)>> = Mutex::new(VecDeque::new());

impl Flag {
    /// One that is not set.
    pub(crate) fn new(context: &'static Context) -> Result<Self> {
        let mut free = FREE.lock();
        if free.len() < FREE_AT_LEAST {
            free.extend(pin_words(context, 2 * FREE_AT_LEAST)?);
        }
        let (word, address) = free.pop_front().ok_or_else(|| Error::Internal("no flag is free".into()))?;
        word.store(0, SeqCst);
        Ok(Self(Arc::new(Place { word, address, context })))
    }

    pub(crate) fn set(&self) {
        self.0.word.store(1, SeqCst);
    }

    /// A kernel's write shows once an event after it has come.
    pub fn is_set(&self) -> bool {
        self.0.word.load(SeqCst) != 0
    }

    pub(crate) fn address(&self) -> u64 {
        self.0.address
    }
}

/// Each word with its address, which under unified addressing is the same for every device.
fn pin_words(context: &Context, count: usize) -> Result<impl Iterator<Item = (&'static AtomicU32, u64)>> {
    let (start, mut address) = (pinned::allocate(context, count * size_of::<u32>())?.cast::<AtomicU32>(), 0);
    // SAFETY: the memory is pinned for good and aligned to a page, and is initialised before it is borrowed.
    let words = unsafe {
        context
            .call("map host memory", || sys::cuMemHostGetDevicePointer_v2(&mut address, start.as_ptr().cast(), 0))?;
        start.write_bytes(0, count);
        std::slice::from_raw_parts(start.as_ptr(), count)
    };
    Ok(words.iter().zip((address..).step_by(size_of::<u32>())))
}
