//! Communicators whose owners are gone.
//!
//! Destroying one waits for the whole device and for other ranks, so it must not happen whenever one rank's garbage
//! collector runs. They are kept for the next owner with the same ranks, and destroyed when the process ends.

use std::ptr;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Communicator;
use crate::driver::Context;

static SPARE: Mutex<Vec<Arc<Communicator>>> = Mutex::new(Vec::new());

/// It must have no unfinished work.
pub fn keep(communicator: Arc<Communicator>) {
    SPARE.lock().push(communicator);
}

/// Takes out all in which this process has that place.
pub fn take(context: &Context, rank: usize, size: usize) -> Vec<Arc<Communicator>> {
    let fits = |each: &mut Arc<Communicator>| ptr::eq(each.context, context) && (each.rank, each.size) == (rank, size);
    SPARE.lock().extract_if(.., fits).collect()
}

/// Destroys the communicators that were kept for reuse. To be called when the process ends.
pub fn close_spare_communicators() {
    let mut all = std::mem::take(&mut *SPARE.lock());
    // The ranks may have given them up in different orders.
    all.sort_by_key(|each| each.identity());
    all.iter().for_each(|each| each.close());
}
