"""Ranks that disagree, die, stall or are interrupted, in the backend and in the wrapper."""

import logging.handlers
import multiprocessing
import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

import bucketline
from ranks import on_ranks, run_ranks
from waits import WAITS, all_reduce, signals, then_say_done, training, wait_for_the_others


@on_ranks()
def test_a_disagreement_raises_on_all_ranks_and_says_who_asked_for_what(me):
    def grid(*shape):
        return torch.ones(shape or (2, 3))

    def gather(own):
        dist.gather(own, None if me.rank else [own.clone() for _ in range(3)])

    def coalesced(count):
        dist.group.WORLD.allreduce_coalesced([grid() for _ in range(count)], blocking)

    blocking = dist.AllreduceCoalescedOptions()
    blocking.asyncOp = False
    for call, usual, odd, words in [
        (lambda kind: kind(grid()), dist.all_reduce, lambda own: dist.broadcast(own, 0), "broadcast"),
        (lambda kind: kind(), all_reduce, dist.barrier, "barrier"),
        (lambda op: all_reduce(op=op), dist.ReduceOp.SUM, dist.ReduceOp.MAX, "max"),
        (dist.all_reduce, grid(), grid().int(), "int32"),
        (dist.all_reduce, grid(), grid(3, 2), r"\[3, 2\]"),
        (dist.all_reduce, grid(), grid(1 << 20), r"\[1048576\]"),
        (dist.all_reduce, grid(), grid().to_sparse(), "sparse"),
        (dist.all_reduce, grid().to_sparse(), grid().to_sparse(1), "1 sparse dimensions"),
        (lambda root: dist.broadcast(grid(), root), 0, 1, "from rank 1"),
        (lambda own: dist.all_gather([own.clone() for _ in range(3)], own), grid(), grid(3, 2), r"\[3, 2\]"),
        (lambda own: dist.reduce_scatter(own.clone(), [own] * 3), grid(), grid(3, 2), r"\[3, 2\]"),
        (gather, grid(), grid(3, 2), r"\[3, 2\]"),
        (coalesced, 2, 3, "3 tensors"),
    ]:
        with pytest.raises(
            dist.DistBackendError, match=f"rank 0 and rank 2 asked for .*, but rank 1 asked for .*{words}"
        ):
            call(odd if me.rank == 1 else usual)
    with pytest.raises(dist.DistBackendError, match="rank 0 sends 4 bytes to rank 1, which expects 8"):
        dist.all_to_all_single(torch.ones(6 if me.rank == 1 else 3), torch.ones(3))
    dist.all_reduce(own := grid())
    assert own.eq(3).all()


@on_ranks()
def test_different_models_are_refused_on_all_ranks(me):
    for odd in (nn.Linear(3, 2), nn.Linear(2, 3).double(), nn.Linear(2, 3, bias=False)):
        with pytest.raises(RuntimeError, match="rank 1"):
            bucketline.DistributedDataParallel(odd if me.rank == 1 else nn.Linear(2, 3))


@on_ranks()
def test_a_gradient_row_outside_the_table_raises_on_all_ranks(me):
    model = bucketline.DistributedDataParallel(nn.Embedding(5, 1, sparse=True))
    stray = torch.sparse_coo_tensor([[5 if me.rank == 1 else 0]], [[1.0]], (5, 1), check_invariants=False)
    model.module.weight.register_hook(lambda _: stray)
    with pytest.raises(RuntimeError, match="on rank 1, the gradient of weight: index 5 is out of range"):
        model(torch.tensor([0])).sum().backward()


@pytest.mark.parametrize("wait", WAITS)
def test_a_killed_rank_is_named_though_its_child_lives(wait):
    def on_rank(me):
        action = WAITS[wait]()
        dist.barrier()
        if me.rank == 2:
            if os.fork() == 0:
                try:
                    wait_for_the_others(me)
                finally:
                    os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)
        began = time.monotonic()
        with then_say_done(me), pytest.raises(RuntimeError, match="rank 2 died"):
            action()
        assert time.monotonic() - began < 5

    run_ranks(on_rank, dies=[2])


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_killed_while_the_group_forms_is_named(victim):
    def on_rank(me):
        store = signals(me)
        dist.init_process_group("bucketline", store=store, rank=me.rank, world_size=2)
        if me.rank == victim:
            threading.Timer(3, os.kill, (os.getpid(), signal.SIGKILL)).start()
        with pytest.raises(dist.DistBackendError, match=f"rank {victim} died"):
            type(dist.group.WORLD)(store, me.rank, 3, timedelta(minutes=1))

    run_ranks(on_rank, 2, backend=None, dies=[victim])


@on_ranks()
def test_a_rank_that_left_is_named(me):
    if me.rank == 2:
        return dist.destroy_process_group()
    with pytest.raises(dist.DistBackendError, match="rank 2 exited or left the group"):
        all_reduce()


@pytest.mark.parametrize(
    ("wait", "frozen", "place"),
    [
        pytest.param("blocking", False, r"all_reduce #\d+", id="stalled"),
        pytest.param("background", True, r"all_reduce #\d+", id="frozen"),
        pytest.param("backward", True, r"step 2, bucket 0 \(", id="frozen before backward"),
    ],
)
def test_a_late_rank_is_named_in_a_warning_and_then_an_error(wait, frozen, place):
    # A wrapper keeps the timeout that it was made with, so this must also cover making it.
    seconds = 6

    def on_rank(me):
        # What is slow only the first time comes before the short timeout.
        WAITS[wait]()
        dist.barrier()
        dist.group.WORLD.set_timeout(timedelta(seconds=seconds))
        action = WAITS[wait]()
        dist.barrier()
        if me.rank == 2:
            if frozen:
                # The others wake it, so that it can answer.
                signals(me).set("pid", str(os.getpid()))
                os.kill(os.getpid(), signal.SIGSTOP)
            return wait_for_the_others(me)
        logging.getLogger("bucketline").addHandler(log := logging.handlers.BufferingHandler(100))
        try:
            with then_say_done(me), pytest.raises(dist.DistBackendError) as error:
                action()
        finally:
            if frozen:
                os.kill(int(signals(me).get("pid")), signal.SIGCONT)
        error.match(f"{place}.*rank 2 did not arrive .*; it was last in barrier #")
        assert any(
            f"rank 2 did not arrive within {seconds // 2} s; it was last in barrier" in line.getMessage()
            for line in log.buffer
        )

    run_ranks(on_rank)


def press_ctrl_c_soon():
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()


@on_ranks(2)
@pytest.mark.parametrize("wait", sorted(WAITS.keys() - {"future"}))
def test_ctrl_c_interrupts_a_wait(me, wait):
    """Waiting for a future is PyTorch's own code, which no signal interrupts."""
    action = WAITS[wait]()
    if me.rank == 1:
        return wait_for_the_others(me)
    began = time.monotonic()
    with then_say_done(me), pytest.raises(KeyboardInterrupt):
        press_ctrl_c_soon()
        action()
    assert time.monotonic() - began < 30, "only the group's timeout ended the wait"


@on_ranks(1, backend=None)
@pytest.mark.parametrize("rank", [0, 1])
def test_ctrl_c_interrupts_init(me, rank):
    with pytest.raises(KeyboardInterrupt):
        press_ctrl_c_soon()
        dist.init_process_group("bucketline", store=signals(me), rank=rank, world_size=2)


@on_ranks(2)
def test_work_that_an_interrupted_call_was_running_fails_without_another_interrupt(me):
    if me.rank == 1:
        return wait_for_the_others(me)
    with then_say_done(me):
        with pytest.raises(KeyboardInterrupt):
            press_ctrl_c_soon()
            works = [all_reduce(async_op=True) for _ in range(3)]
            all_reduce()
        dist.group.WORLD.abort()
    for work in works:
        with pytest.raises(dist.DistBackendError):
            work.wait()


@on_ranks(2)
def test_a_signal_handler_that_returns_does_not_end_a_wait(me):
    if me.rank == 1:
        signals(me).wait(["handled"])
    else:
        signal.signal(signal.SIGALRM, lambda *_: signals(me).set("handled", ""))
        signal.setitimer(signal.ITIMER_REAL, 0.2)
    dist.all_reduce(own := torch.ones(1))
    assert own == 2


@on_ranks(2)
def test_a_forked_worker_harms_nothing(me):
    step = training()
    all_reduce(async_op=True).wait()
    for _ in torch.utils.data.DataLoader(range(4), batch_size=2, num_workers=1, multiprocessing_context="fork"):
        step()

    def misuse():
        with pytest.raises(RuntimeError, match="a forked process cannot use its parent's group"):
            all_reduce()
        dist.destroy_process_group()

    child = multiprocessing.get_context("fork").Process(target=misuse)
    child.start()
    child.join()
    assert child.exitcode == 0
    # Long enough for the other rank to check that this one is alive.
    time.sleep(0.3 * me.rank)
    all_reduce()
    step()
