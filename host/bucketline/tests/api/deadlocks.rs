//! Ranks that wait for each other in different channels.

use std::time::Duration;
use std::{process, thread};

use rustix::process::{Pid, Signal, WaitOptions, set_parent_process_death_signal, waitpid};

use crate::support::{assert_fails, assert_step_works, barrier, join, on_processes, two_parameters};

/// Goes on in a process without the test harness's thread, which would count as one that may still make a call.
#[allow(unsafe_code)]
fn leave_the_harness() {
    // SAFETY: the only other thread is the harness's, which waits for this one and holds no lock.
    if let Some(child) = Pid::from_raw(unsafe { libc::fork() }) {
        let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
        process::exit(status.exit_status().unwrap());
    }
    set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
}

#[test]
fn a_deadlock_is_named_on_all_ranks() {
    on_processes(|rank| {
        leave_the_harness();
        let group = join();
        let mut reducer = two_parameters(&group).build().unwrap();
        // Rank 1 closes the cycle last, so that no rank is left out of it for coming late.
        thread::sleep(Duration::from_secs((rank == 1).into()));
        let outcome =
            if rank == 1 { group.broadcast::<f32>(&mut []) } else { reducer.step().unwrap().finish().map(drop) };
        assert_fails(outcome, "Group", "rank 1 waits for rank 0 and rank 2 in broadcast");
    });
}

#[test]
fn a_slow_thread_is_not_taken_for_a_deadlock() {
    on_processes(|rank| {
        leave_the_harness();
        let group = join();
        let mut reducer = two_parameters(&group).build().unwrap();
        thread::scope(|scope| {
            if rank == 1 {
                scope.spawn(|| {
                    thread::sleep(Duration::from_secs(3));
                    barrier(&group);
                });
            } else {
                barrier(&group);
            }
            assert_step_works(&mut reducer, &group);
        });
    });
}
