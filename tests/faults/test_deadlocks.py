"""Ranks that wait for each other in different channels, and ranks that only look as if they did."""

import copy
import logging.handlers
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import bucketline
from hosts import run_on_hosts
from ranks import assert_same_on_all_ranks, on_ranks, run_ranks
from reference import net_loss, small_net

# Twice what it takes to name a deadlock.
LONG_S = 3


def wrapped(**options):
    model = bucketline.DistributedDataParallel(small_net(), **options)
    step(model)
    return model


def step(model):
    net_loss(model, dist.get_rank(), 0).backward()


def all_reduce(group=None, **options):
    return dist.all_reduce(torch.ones(3), group=group, **options)


# Each returns what rank 1 does, what the others do, and a pattern for each of the two places.


def step_against_barrier():
    model = wrapped()
    return dist.barrier, lambda: step(model), r"barrier #\d+ on group 0", r"step 1, .* on model 0"


def two_wrappers():
    first, second = wrapped(), wrapped()
    return lambda: step(second), lambda: step(first), r"step 1, .* on model 1", r"step 1, .* on model 0"


def copy_against_step():
    model = wrapped()
    return lambda: step(copy.deepcopy(model)), lambda: step(model), r"barrier #\d+ on group 0", "step 1, .* on model 0"


def copy_against_barrier_and_step():
    model = wrapped()
    odd, usual = lambda: step(copy.deepcopy(model)), lambda: (dist.barrier(), step(model))
    return odd, usual, "connecting a new model, such as a copy", "step 1, .* on model 0"


def background_work_on_two_groups():
    group = dist.new_group()
    odd, usual = lambda: all_reduce(group, async_op=True).wait(), lambda: (all_reduce(async_op=True), dist.barrier())
    return odd, usual, r"all_reduce #\d+ on group 1", r"all_reduce #\d+ on group 0"


DEADLOCKS = [
    step_against_barrier,
    two_wrappers,
    copy_against_step,
    copy_against_barrier_and_step,
    background_work_on_two_groups,
]


def assert_deadlock_is_named(me, prepare):
    odd, usual, odd_place, usual_place = prepare()
    # Rank 1 closes the cycle last, so that no rank is left out of it for coming late.
    time.sleep(me.rank == 1)
    with pytest.raises(dist.DistBackendError, match="deadlock") as error:
        (odd if me.rank == 1 else usual)()
    others = {3: "rank 0 and rank 2", 4: "rank 0, rank 2 and rank 3"}[me.size]
    error.match(f"{others} wait for rank 1 in {usual_place}.*; rank 1 waits for {others} in {odd_place}")


@on_ranks()
@pytest.mark.parametrize("prepare", DEADLOCKS)
def test_a_deadlock_raises_on_all_ranks_and_says_who_waits_where(me, prepare):
    assert_deadlock_is_named(me, prepare)


@pytest.mark.parametrize("layout", [(0, 0, 1, 1), (0, 1, 2)], ids=["a follower", "a leader"])
@pytest.mark.parametrize("prepare", [step_against_barrier, copy_against_barrier_and_step])
def test_a_deadlock_between_hosts(layout, prepare):
    run_on_hosts(lambda me: assert_deadlock_is_named(me, prepare), layout)


@on_ranks(backend="gloo")
@pytest.mark.parametrize("prepare", [two_wrappers, copy_against_barrier_and_step])
def test_a_deadlock_between_wrappers_on_gloo(me, prepare):
    assert_deadlock_is_named(me, prepare)


@on_ranks()
def test_a_ring_of_groups(me):
    pairs = [dist.new_group([rank, (rank + 1) % 3]) for rank in range(3)]
    with pytest.raises(dist.DistBackendError, match=r"rank 0 waits for rank 1 .*; rank 1 waits for rank 2 .*; rank 2"):
        all_reduce(pairs[me.rank])


@on_ranks()
def test_a_rank_that_goes_on_or_comes_late_hears_of_the_deadlock_too(me):
    model, signals = wrapped(), dist.FileStore(str(me.folder / "signals"), -1)
    if me.rank == 2:
        signals.wait(["raised"])
    calls = [dist.barrier, lambda: step(model)]
    for call in reversed(calls) if me.rank == 1 else calls:
        with pytest.raises(RuntimeError, match="deadlock: rank 0 waits for rank 1 in barrier"):
            call()
    signals.set("raised", "")


@on_ranks()
def test_threads_that_make_no_calls_hide_no_deadlock(me):
    batches = iter(torch.utils.data.DataLoader(range(9), num_workers=1, multiprocessing_context="fork"))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(next, batches).result()
        assert_deadlock_is_named(me, step_against_barrier)


@on_ranks()
def test_a_deadlock_of_ranks_with_several_waiting_threads(me):
    first, second = dist.new_group(), dist.new_group()
    future = all_reduce(first, async_op=True).get_future() if me.rank == 1 else None
    with pytest.raises(dist.DistBackendError, match=r"rank 1 waits .* on group [01]; rank 1 waits .* on group [01]"):
        all_reduce(None if future else second)


@on_ranks()
def test_a_deadlock_on_one_of_autograds_threads(me):
    """Autograd runs a device's backward on a thread of its own, and so too one that is nested over 60 deep."""
    group, errors = dist.new_group(), []

    def keep_error(call):
        # PyTorch cannot pass an exception on from a thread for nested passes.
        with pytest.raises(dist.DistBackendError) as error:
            call()
        errors.append(error)

    def nested(depth):
        if depth == 0:
            assert threading.current_thread() is not threading.main_thread()
            return keep_error(lambda: all_reduce(group))
        with torch.enable_grad():
            leaf = torch.ones((), requires_grad=True)
            leaf.register_hook(lambda _: nested(depth - 1))
            leaf.backward()

    time.sleep(me.rank == 1)
    nested(64) if me.rank == 1 else keep_error(dist.barrier)
    errors[0].match("rank 1 waits for rank 0 and rank 2 in all_reduce")


def chain_to_a_slow_rank(me):
    pair, model = dist.new_group([1, 2]), wrapped()
    time.sleep(LONG_S * (me.rank == 2))
    if me.rank > 0:
        all_reduce(pair)
    step(model)
    assert_same_on_all_ranks(parameter.grad for parameter in model.parameters())


def test_a_chain_of_waits_that_ends_at_a_slow_rank_is_no_deadlock():
    run_ranks(chain_to_a_slow_rank)
    run_on_hosts(chain_to_a_slow_rank, (0, 1, 1))


@on_ranks()
def test_queued_work_is_no_deadlock(me):
    """Ranks 0 and 1 wait in different groups, but have both made both calls."""
    groups, tensors = [dist.new_group(), dist.new_group()], torch.ones(2, 3)
    time.sleep(LONG_S * (me.rank == 2))
    works = [dist.all_reduce(tensors[at], group=group, async_op=True) for at, group in enumerate(groups)]
    for work in reversed(works) if me.rank == 1 else works:
        work.wait()
    assert tensors.eq(3).all()


def by_timer(call):
    threading.Timer(LONG_S, call).start()


def by_daemon(call):
    threading.Thread(target=lambda: (time.sleep(LONG_S), call()), daemon=True).start()


def by_pool(call):
    pool = ThreadPoolExecutor(1)
    pool.submit(time.sleep, LONG_S)
    pool.submit(call)


@on_ranks()
@pytest.mark.parametrize("later", [by_timer, by_daemon, by_pool])
def test_a_call_that_another_thread_will_make_is_no_deadlock(me, later):
    model = wrapped()
    later(dist.barrier) if me.rank == 1 else dist.barrier()
    step(model)
    assert_same_on_all_ranks(parameter.grad for parameter in model.parameters())


@on_ranks()
def test_a_call_that_a_future_will_make_is_no_deadlock(me):
    pair, late, tensor = dist.new_group([0, 1]), dist.new_group([1, 2]), torch.ones(1)
    other_pair = dist.new_group([0, 1])
    if me.rank == 2:
        time.sleep(LONG_S)
        return all_reduce(late)
    if me.rank == 1:
        all_reduce(late, async_op=True).get_future().then(lambda _: all_reduce(pair))
    else:
        all_reduce(pair)
    dist.all_reduce(tensor, group=other_pair)
    assert tensor == 2


@on_ranks()
@pytest.mark.parametrize("limited", ["wait", "call"])
def test_a_wait_with_a_limit_of_its_own_is_no_deadlock(me, limited):
    group, limit, tensor = dist.new_group(), timedelta(seconds=LONG_S), torch.ones(1)
    if me.rank == 1:
        with pytest.raises(dist.DistBackendError, match=f"within {LONG_S}"):
            all_reduce(group, async_op=True).wait(limit) if limited == "wait" else group.monitored_barrier(limit)
    dist.all_reduce(tensor)
    assert tensor == 3


@on_ranks()
def test_a_thread_that_keeps_a_deadlock_from_being_certain_is_named(me):
    group, done = dist.new_group(), threading.Event()
    if me.rank == 1:
        threading.Thread(target=lambda: done.wait(), name="uploader").start()
    else:
        group.set_timeout(timedelta(seconds=LONG_S))
        with pytest.raises(dist.DistBackendError, match=r'rank 1 did not arrive .* unless its thread "uploader" ends'):
            all_reduce(group)
    dist.barrier()
    done.set()


@pytest.mark.parametrize("layout", [(0, 0, 0), (0, 1, 1)], ids=["one host", "two hosts"])
def test_a_rank_in_a_collective_of_gloo_is_said_to_be_outside(layout):
    def on_rank(me):
        # What is slow only the first time comes before the short timeout.
        wrapped()
        model = wrapped(process_group=dist.new_group(timeout=timedelta(seconds=10)))
        if me.rank == 2:
            with pytest.raises(RuntimeError):
                all_reduce(async_op=True).wait(timedelta(seconds=7.5))
            return model.reducer.native.shut_down()
        logging.getLogger("bucketline").addHandler(log := logging.handlers.BufferingHandler(100))
        with pytest.raises(dist.DistBackendError) as error:
            step(model)
        error.match(r"rank 2 did not arrive; it was outside bucketline for \d+\.\d s after step 0, .* Gloo or NCCL")
        warning = r"rank 2 did not arrive within 5 s; it was last in step 0, .* outside bucketline for \d+\.\d s"
        assert any(re.search(warning, line.getMessage()) for line in log.buffer)

    run_on_hosts(on_rank, layout, backend="gloo")
