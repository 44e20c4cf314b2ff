//! Cuts a forked child, such as a DataLoader's worker, off from what it would share with its parent.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

/// Run in the child.
type Action = Box<dyn Fn()>;
/// Each is run in the parent, just before a fork.
type Preparations = BTreeMap<u64, Box<dyn Fn() -> Action + Send>>;

// The standard library's lock, since releasing it in the child touches nothing but its own word.
static PREPARATIONS: Mutex<Preparations> = Mutex::new(BTreeMap::new());

struct Fork {
    actions: Vec<Action>,
    preparations: MutexGuard<'static, Preparations>,
}

thread_local! {
    static UNDER_WAY: Cell<Option<Fork>> = const { Cell::new(None) };
}

fn preparations() -> MutexGuard<'static, Preparations> {
    PREPARATIONS.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    let _thread_is_ending = UNDER_WAY.try_with(|fork| {
        let preparations = preparations();
        fork.set(Some(Fork { actions: preparations.values().map(|prepare| prepare()).collect(), preparations }));
    });
}

extern "C" fn in_parent() {
    let _thread_is_ending = UNDER_WAY.try_with(Cell::take);
}

extern "C" fn in_child() {
    let Ok(Some(Fork { actions, mut preparations })) = UNDER_WAY.try_with(Cell::take) else { return };
    // They are leaked, as freeing is not allowed here.
    std::mem::forget(std::mem::take(&mut *preparations));
    ManuallyDrop::new(actions).iter().for_each(|action| action());
}

/// While this lives, a forked child begins by running an action.
pub struct InForks(u64);

impl InForks {
    /// `action` may only make system calls: the child has no other thread that could release a lock.
    pub fn run(action: impl Fn() + Copy + Send + 'static) -> Self {
        Self::prepare(move || action)
    }

    /// The same, with an action that `prepare` makes just before each fork. The child never drops it. No thread may
    /// make or drop an `InForks` while it holds a lock that `prepare` takes.
    pub fn prepare<A: Fn() + 'static>(prepare: impl Fn() -> A + Send + 'static) -> Self {
        static HANDLERS: Once = Once::new();
        static NUMBERS: AtomicU64 = AtomicU64::new(0);
        // SAFETY: the handlers hold one lock over the fork, and in the child only run the actions.
        HANDLERS.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) });
        let number = NUMBERS.fetch_add(1, Ordering::Relaxed);
        preparations().insert(number, Box::new(move || Box::new(prepare())));
        Self(number)
    }
}

impl Drop for InForks {
    fn drop(&mut self) {
        preparations().remove(&self.0);
    }
}
