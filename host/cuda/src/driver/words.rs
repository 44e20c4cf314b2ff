//! Words and flags between kernels and the host.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use bucketline_collectives::{Error, Result};
use parking_lot::Mutex;

use super::{Context, pinned, sys};

/// Words that kernels and the host can both write and read, with no copy. A kernel's write shows once an event after
/// it has come.
#[derive(Clone)]
pub struct Words(Arc<Place>);

/// One such word.
#[derive(Clone)]
pub struct Flag {
    words: Words,
    number: usize,
}

/// Some words and their address, which under unified addressing is the same for every device.
type Run = (&'static [AtomicU64], u64);

/// Is never unpinned, so a kernel that is late does no harm.
struct Place {
    run: Run,
    context: &'static Context,
}

impl Drop for Place {
    fn drop(&mut self) {
        // A forked child may have inherited the lock held.
        if !self.context.is_inherited() {
            FREE.lock().entry(self.run.0.len()).or_default().push_back(self.run);
        }
    }
}

/// Freed runs are taken oldest first, and only while this many of their length are free, or this many words. So kernels
/// are long done with them.
const FREE_RUNS: usize = 64;
const FREE_WORDS: usize = 4096;

static FREE: Mutex<BTreeMap<usize, VecDeque<Run>>> = Mutex::new(BTreeMap::new());

impl Words {
    /// At least `count` zeros.
    pub(crate) fn new(context: &'static Context, count: usize) -> Result<Self> {
        let (len, mut all) = (count.next_power_of_two(), FREE.lock());
        let (free, at_least) = (all.entry(len).or_default(), FREE_RUNS.max(FREE_WORDS / len));
        if free.len() < at_least {
            free.extend(pin_runs(context, 2 * at_least, len)?);
        }
        let run = free.pop_front().ok_or_else(|| Error::Internal("no word is free".into()))?;
        run.0.iter().for_each(|word| word.store(0, Relaxed));
        Ok(Self(Arc::new(Place { run, context })))
    }

    /// The word of that `number`.
    pub fn get(&self, number: usize) -> u64 {
        self.0.run.0[number].load(SeqCst)
    }

    /// The word of that `number`, as a flag.
    pub fn flag(&self, number: usize) -> Flag {
        Flag { words: self.clone(), number }
    }

    /// Panics if there is no such word.
    pub(crate) fn address_of(&self, number: usize) -> u64 {
        assert!(number < self.0.run.0.len());
        self.0.run.1 + (number * size_of::<u64>()) as u64
    }
}

impl Flag {
    /// One that is not set.
    pub(crate) fn new(context: &'static Context) -> Result<Self> {
        Words::new(context, 1).map(|words| words.flag(0))
    }

    pub(crate) fn set(&self) {
        self.words.0.run.0[self.number].store(1, SeqCst);
    }

    /// Whether the host or a kernel has set it.
    pub fn is_set(&self) -> bool {
        self.words.get(self.number) != 0
    }

    pub(crate) fn address(&self) -> u64 {
        self.words.address_of(self.number)
    }
}

fn pin_runs(context: &Context, runs: usize, len: usize) -> Result<impl Iterator<Item = Run>> {
    let (start, mut address) = (pinned::allocate(context, runs * len * size_of::<u64>())?.cast::<AtomicU64>(), 0);
    // SAFETY: the memory is pinned for good and aligned to a page, and is initialised before it is borrowed.
    let words = unsafe {
        context
            .call("map host memory", || sys::cuMemHostGetDevicePointer_v2(&mut address, start.as_ptr().cast(), 0))?;
        start.write_bytes(0, runs * len);
        std::slice::from_raw_parts(start.as_ptr(), runs * len)
    };
    Ok(words.chunks(len).zip((address..).step_by(len * size_of::<u64>())))
}
