"""A rank that dies or stalls gives the others an error that names it, and never a plausible result."""

import datetime
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import bucketline
from card import DEVICE, SEVERAL, claim, needs_the_stand_in, on_cards
from given import Given, assert_near, dense, exact_mean, reduced, rows, wrap
from ranks import meet


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def let_rank_1_die(me):
    """Once the others have ended their healthy calls, and have had a moment to begin the next."""
    meet(me, "healthy")
    if me.rank == 1:
        time.sleep(2)
        die()


def await_device():
    """It would hang if a kernel were still waiting for the lost rank."""
    if DEVICE == "cuda":
        torch.cuda.synchronize()


@on_cards(SEVERAL, dies=[1])
def test_a_rank_dies_between_steps(me):
    claim(me)
    wrapped = wrap([(100,), (20, 4)], bucket_cap_mb=1e-6)
    gradients = [torch.ones(100), rows(me.rank, 0, (20, 4), 5)]
    for _ in range(3):
        reduced(wrapped, gradients)
    let_rank_1_die(me)
    with pytest.raises(RuntimeError, match=r"step 3, .*rank 1 died"):
        reduced(wrapped, gradients)
    await_device()


@on_cards(SEVERAL, dies=[1])
def test_a_policys_state_can_be_saved_after_a_rank_has_died(me):
    def state():
        return wrapped.policy_state_dict()[f"rank {me.rank}"]["states"]

    claim(me)
    wrapped = wrap([(100,)], reduction="top-k")
    reduced(wrapped, dense(me.rank, 0, [(100,)]))
    before = state()
    let_rank_1_die(me)
    with pytest.raises(RuntimeError, match="rank 1 died"):
        reduced(wrapped, dense(me.rank, 1, [(100,)]))
    assert before["weights.0"]["residual"].any()
    torch.testing.assert_close(state(), before, rtol=0, atol=0)


@on_cards(SEVERAL, dies=[1])
def test_a_rank_dies_while_a_collective_is_on_the_device(me):
    claim(me)
    tensor = torch.ones(1000, device=DEVICE)
    dist.all_reduce(tensor)
    await_device()
    let_rank_1_die(me)
    with pytest.raises(RuntimeError, match="rank 1 died"):
        dist.all_reduce(tensor, async_op=True).wait()
    await_device()
    assert tensor.isnan().all()


@on_cards(SEVERAL)
def test_a_rank_that_never_comes_is_named_after_the_timeout(me):
    claim(me)
    dist.all_reduce(tensor := torch.ones(8, device=DEVICE))
    await_device()
    dist.group.WORLD.set_timeout(datetime.timedelta(seconds=3))
    if me.rank != 1:
        with pytest.raises(RuntimeError, match=r"rank 1 did not arrive"):
            dist.all_reduce(tensor, async_op=True).wait()
        await_device()
        assert tensor.isnan().all()


@on_cards(SEVERAL)
def test_a_buffer_that_changes_its_length_on_one_rank_raises_on_all(me):
    claim(me)
    model = Given([(4,)], torch.float32)
    model.register_buffer("cache", torch.ones(3))
    wrapped = bucketline.DistributedDataParallel(model.to(DEVICE))
    for _ in range(2):
        reduced(wrapped, [torch.ones(4)])
    model.cache = torch.ones(5 if me.rank == 1 else 3, device=DEVICE)
    with pytest.raises(RuntimeError, match=r"broadcast of buffers after cache became float32\[5\]"):
        reduced(wrapped, [torch.ones(4)])
    await_device()


@needs_the_stand_in
@on_cards(SEVERAL)
def test_a_rank_that_has_no_memory_for_a_bucket_can_skip_its_batch(me):
    stand_in, wrapped = claim(me), wrap(bucket_cap_mb=1e-6)
    for step in range(3):
        reduced(wrapped, dense(me.rank, step))
    if me.rank == 1:
        # The second is the attempt after PyTorch has emptied its cache.
        stand_in.library.stand_in_refuse_allocations(2)
        with pytest.raises(RuntimeError, match="out of memory"):
            reduced(wrapped, dense(me.rank, 3))
        wrapped.skip_batch()
    else:
        reduced(wrapped, dense(me.rank, 3))
    results = [weight.grad for weight in wrapped.parameters()]
    assert_near(results, exact_mean([dense(rank, 3) for rank in range(me.size) if rank != 1]), 1e-6)
    assert stand_in.library.stand_in_fault() is None
