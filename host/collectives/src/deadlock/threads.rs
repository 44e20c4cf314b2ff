//! Tells whether a process has a thread that may still make a call while others wait.

use std::cell::Cell;
use std::fs;
use std::sync::OnceLock;

/// How to look at the threads of a program. Both are called on a thread that waits, with no lock held.
#[derive(Clone, Copy)]
pub struct Threads {
    /// The id of the calling thread.
    pub current: fn() -> u64,
    /// Given the ids of the threads that wait, names another that may still make a call.
    pub find_active: fn(&[u64]) -> Option<String>,
}

static THREADS: OnceLock<Threads> = OnceLock::new();

thread_local! {
    static IS_PROGRESS_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// Replaces the default, under which every thread that bucketline did not start may make a call. Only the first call
/// counts.
pub fn set_threads(threads: Threads) {
    THREADS.get_or_init(|| threads);
}

pub(super) fn threads() -> Threads {
    THREADS.get().copied().unwrap_or(Threads { current: current_task, find_active: find_active_task })
}

/// The calling thread only runs what others have queued, so its waits do not hold up the program.
pub fn mark_progress_thread() {
    IS_PROGRESS_THREAD.set(true);
}

pub(super) fn is_progress_thread() -> bool {
    IS_PROGRESS_THREAD.get()
}

fn current_task() -> u64 {
    rustix::thread::gettid().as_raw_pid().unsigned_abs().into()
}

fn find_active_task(waiting: &[u64]) -> Option<String> {
    let (Ok(tasks), Ok(program)) = (fs::read_dir("/proc/self/task"), fs::read_to_string("/proc/self/comm")) else {
        return Some("unknown".into());
    };
    let is_waiting = |task: &fs::DirEntry| waiting.iter().any(|id| task.file_name() == id.to_string().as_str());
    let names = tasks.flatten().filter(|task| !is_waiting(task));
    let mut names = names.filter_map(|task| fs::read_to_string(task.path().join("comm")).ok());
    // A thread without a name has the program's, whatever that is.
    names.find(|name| *name == program || !name.starts_with("bucketline")).map(|name| name.trim_end().into())
}
