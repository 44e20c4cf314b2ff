//! Disagreements, stalls, interrupts and panics.

use std::time::Duration;

use bucketline_collectives::{Call, Channel, ChannelQueue, Error, Result, interruptible};
use bucketline_kernels::{DType, Op, Reduction};

use crate::support::{CALL, SLOT_BYTES, assert_fails, channels, on_ranks};

/// Rank 0 had arrived at a barrier before it gave up. Another host may see the first before it hears of the second, and
/// then passes that barrier, but it cannot pass the next.
#[track_caller]
fn assert_learns_that_rank_0_gave_up(channel: &mut Channel) {
    let passed = channel.barrier(CALL);
    assert!(passed.is_err() || channel.hosts() > 1);
    assert_fails(passed.and_then(|()| channel.barrier(CALL)), "rank 0 gave up");
}

#[test]
fn a_disagreement_changes_nothing_and_leaves_the_channel_usable() {
    on_ranks(3, |rank, channel| {
        let sum = Reduction::new(Op::Sum, DType::U8).unwrap();
        let mut data = vec![1; if rank == 1 { 3 * SLOT_BYTES } else { 4 }];
        assert_fails(channel.all_reduce(CALL, sum, &mut data), "rank 0 and rank 2 asked for test #1 (sum of uint8, 4");
        channel.all_reduce(CALL, sum, &mut data[..4]).unwrap();
        assert!(data[..4] == [3; 4] && data[4..].iter().all(|&byte| byte == 1));
    });
}

#[test]
fn a_difference_at_the_end_of_a_long_description_shows() {
    on_ranks(2, |rank, channel| {
        let about = &format!("{}{rank}", "é".repeat(500));
        assert_fails(channel.barrier(Call { name: "test", about }), "the ranks disagree");
    });
}

#[test]
fn a_late_rank_is_named_and_told_when_it_comes() {
    let mut ranks = channels(2);
    ranks[0].set_timeout(Duration::from_millis(100));
    assert_fails(ranks[0].barrier(CALL), "rank 1 did not arrive within 0.1 s; it was last in");
    assert_fails(ranks[0].barrier(CALL), "unusable after an earlier failure");
    assert_learns_that_rank_0_gave_up(&mut ranks[1]);
}

#[test]
fn an_interrupt_ends_a_wait() {
    let mut ranks = channels(2);
    assert!(matches!(interruptible(|| true, || ranks[0].barrier(CALL)), Err(Error::Interrupted)));
    assert_learns_that_rank_0_gave_up(&mut ranks[1]);
}

#[test]
fn a_panic_becomes_an_error_on_every_rank() {
    for in_background in [false, true] {
        let queues: Vec<_> = channels(2).into_iter().map(ChannelQueue::new).collect();
        let job = |_: &mut _| -> Result<()> { panic!("on purpose") };
        let outcome = if in_background { queues[0].submit(job).unwrap().take() } else { queues[0].run(job) };
        assert_fails(outcome, "internal error in bucketline, please report it: on purpose");
        assert_fails(queues[1].run(|channel| channel.barrier(CALL)), "rank 0 gave up");
    }
}

#[test]
fn shutting_down_ends_the_work_that_waits() {
    let queues: Vec<_> = channels(2).into_iter().map(ChannelQueue::new).collect();
    let waiting = queues[0].submit(|channel| channel.barrier(CALL)).unwrap();
    queues[0].shut_down(Duration::ZERO);
    assert_fails(waiting.take(), "shut down");
    assert_fails(queues[0].run(|channel| channel.barrier(CALL)), "shut down");
}
