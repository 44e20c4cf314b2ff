//! Cuts a forked child, such as a DataLoader's worker, off from what it would share with its parent.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

type Actions = BTreeMap<u64, Box<dyn Fn() + Send>>;

// The standard library's lock, since releasing it in the child touches nothing but its own word.
static ACTIONS: Mutex<Actions> = Mutex::new(BTreeMap::new());

thread_local! {
    static HELD_OVER_FORK: Cell<Option<MutexGuard<'static, Actions>>> = const { Cell::new(None) };
}

fn actions() -> MutexGuard<'static, Actions> {
    ACTIONS.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    let _thread_is_ending = HELD_OVER_FORK.try_with(|held| held.set(Some(actions())));
}

extern "C" fn in_parent() {
    let _thread_is_ending = HELD_OVER_FORK.try_with(Cell::take);
}

extern "C" fn in_child() {
    let Ok(Some(mut actions)) = HELD_OVER_FORK.try_with(Cell::take) else { return };
    // They are leaked, as freeing is not allowed here.
    std::mem::ManuallyDrop::new(std::mem::take(&mut *actions)).values().for_each(|action| action());
}

/// While this lives, a forked child begins by running an action.
pub struct InForks(u64);

impl InForks {
    /// `action` may only make system calls: the child has no other thread that could release a lock.
    pub fn run(action: impl Fn() + Send + 'static) -> Self {
        static HANDLERS: Once = Once::new();
        static NUMBERS: AtomicU64 = AtomicU64::new(0);
        // SAFETY: the handlers take and release one lock, and in the child only run the actions.
        HANDLERS.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) });
        let number = NUMBERS.fetch_add(1, Ordering::Relaxed);
        actions().insert(number, Box::new(action));
        Self(number)
    }
}

impl Drop for InForks {
    fn drop(&mut self) {
        actions().remove(&self.0);
    }
}
