"""Gradients are views of shared memory. Neither keeping one nor forking may make that show."""

import ctypes
import errno
import inspect
import multiprocessing
import os
import platform
import struct
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import bucketline
from ranks import cases_on_ranks, on_ranks
from reference import Twins, net_loss, wide_net

needs_lazy_buckets = pytest.mark.skipif(
    "lazy_bucket_allocation" not in inspect.signature(nn.parallel.DistributedDataParallel).parameters,
    reason="this release of PyTorch has no lazy_bucket_allocation",
)


def shared_bytes():
    """What the files of this process's groups hold, for all ranks."""
    files = [path for path in Path("/proc/self/fd").iterdir() if "memfd:bucketline" in os.path.realpath(path)]
    return sum({status.st_ino: status.st_blocks * 512 for status in map(os.stat, files)}.values())


def in_a_fork(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join()
    assert child.exitcode == 0


def mappings():
    return Path("/proc/self/maps").read_text().count("memfd:bucketline")


def refuse_to_punch_holes():
    """As gVisor does: from now on `fallocate` fails in this process, in any mode but 0."""
    fallocate = {"x86_64": 285, "aarch64": 47}[platform.machine()]
    load, jump_if_equal, give, allow, refuse = 0x20, 0x15, 0x06, 0x7FFF_0000, 0x5_0000 | errno.EOPNOTSUPP
    program = [
        (load, 0, 0, 0),
        (jump_if_equal, 0, 3, fallocate),
        (load, 0, 0, 24),
        (jump_if_equal, 1, 0, 0),
        (give, 0, 0, refuse),
        (give, 0, 0, allow),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    prctl, no_new_privileges, set_seccomp, by_filter = ctypes.CDLL(None).prctl, 38, 22, 2
    assert prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert prctl(set_seccomp, ctypes.c_ulong(by_filter), struct.pack("HP", len(program), ctypes.addressof(code))) == 0


class Sums(nn.Module):
    """Every element of its gradients is its input."""

    def __init__(self, *lengths):
        super().__init__()
        self.all = nn.ParameterList(torch.zeros(length) for length in lengths)

    def forward(self, factor):
        return torch.cat([*self.all]).sum() * factor


def step_to(wrapped, mean, set_to_none=True):
    wrapped.zero_grad(set_to_none)
    wrapped(mean + dist.get_rank() - 1).backward()
    assert all(each.grad.eq(mean).all() for each in wrapped.parameters())


def fork_to_check_later(gradients, mean):
    """Returns a function that has the child look at `gradients`."""

    def check():
        assert asked.wait(60) and all(each.eq(mean).all() for each in gradients)

    def ask():
        asked.set()
        child.join()
        assert child.exitcode == 0, f"the child's gradients are no longer {mean}"

    context = multiprocessing.get_context("fork")
    asked, child = context.Event(), context.Process(target=check)
    child.start()
    # The parent must be free to use their memory again.
    gradients.clear()
    return ask


@on_ranks()
@pytest.mark.parametrize("holes", ["punched", "refused"])
@pytest.mark.parametrize("is_lazy", [False, pytest.param(True, marks=needs_lazy_buckets)])
def test_freed_memory_is_used_again(me, holes, is_lazy):
    if holes == "refused":
        refuse_to_punch_holes()
    model, held, kept = Sums(1 << 18, 1 << 18), [], []
    wrapped = bucketline.DistributedDataParallel(model, **({"lazy_bucket_allocation": True} if is_lazy else {}))
    for _ in range(2):
        for step in range(12):
            wrapped.set_policy(bucketing=bucketline.Policy("size-cap", cap_mb=1000 if step % 2 else 0.5))
            step_to(wrapped, step)
            kept = [*kept[-2:], (step, model.all[0].grad)]
            assert all(gradient.eq(mean).all() for mean, gradient in kept)
        dist.barrier()
        held.append(shared_bytes())
        dist.barrier()
    # A rank has needed 24 MiB in between.
    assert held[1] - held[0] < me.size * (4 << 20)


@needs_lazy_buckets
@on_ranks()
def test_gradients_kept_from_buckets_that_last_one_step_take_no_mapping(me):
    model = Sums(1 << 18, 1 << 13)
    wrapped = bucketline.DistributedDataParallel(model, bucket_cap_mb=1000, lazy_bucket_allocation=True)
    kept, before = [], mappings()
    for step in range(100):
        step_to(wrapped, step)
        kept.append(model.all[1].grad)
    assert mappings() - before <= me.size and shared_bytes() < me.size * (8 << 20)
    assert all(each.eq(step).all() for step, each in enumerate(kept))


@cases_on_ranks()
class TestSharedGradients:
    def test_a_kept_gradient_does_not_keep_the_rest_of_its_bucket(me):
        model = nn.Sequential(nn.Linear(6, 2000), nn.Linear(2000, 500), nn.Linear(500, 20))
        twins, history, held = Twins(me, model, bucket_cap_mb=1000), [], []
        for _ in range(2):
            for _ in range(5):
                twins.train(net_loss, steps=1)
                history += [(each.grad, each.grad.clone()) for each in (model[1].bias, model[2].weight)]
            dist.barrier()
            held.append(shared_bytes())
        assert held[1] - held[0] < me.size * model[1].weight.nbytes
        assert all(torch.equal(kept, copy) for kept, copy in history)

    def test_a_gradient_kept_from_every_step_takes_no_mapping_and_no_shared_memory(me):
        model = Sums(1 << 15, 1)
        wrapped, kept, counts = bucketline.DistributedDataParallel(model, bucket_cap_mb=1000), [], []
        for _ in range(2):
            for _ in range(100):
                step_to(wrapped, len(kept))
                kept.append(model.all[1].grad)
            dist.barrier()
            counts.append((mappings(), shared_bytes()))
            dist.barrier()
        assert counts[1][0] <= counts[0][0] and counts[1][1] <= counts[0][1]
        assert torch.cat(kept).tolist() == [*range(200)]

    def test_small_buckets_share_pages_and_mappings(me):
        wrapped = bucketline.DistributedDataParallel(Sums(*[4] * 300), bucket_cap_mb=1e-6)
        before = mappings(), shared_bytes()
        dist.barrier()
        for step in range(3):
            step_to(wrapped, step)
        assert len(wrapped.plan().buckets) == 300
        assert mappings() - before[0] <= me.size and shared_bytes() - before[1] < me.size << 18

    def test_a_forked_child_keeps_the_gradients_that_it_was_born_with(me):
        for in_place, set_to_none in [(False, True), (False, False), (True, False)]:
            model, asks = Sums(1 << 15, 5), []
            wrapped = bucketline.DistributedDataParallel(model, gradient_as_bucket_view=in_place)
            for step in range(7):
                step_to(wrapped, step, set_to_none or step < 2)
                if step in (2, 3):
                    # Two children in a row, with a change in between.
                    for mean in (step, -step):
                        asks.append(fork_to_check_later([each.grad for each in model.all], mean))
                        torch._foreach_neg_([each.grad for each in model.all])
            for ask in asks:
                ask()

    def test_a_forked_childs_gradients_are_its_own(me):
        def train_alone():
            twins.model.zero_grad(set_to_none=False)
            twins.model[2].weight.sum().backward()
            assert twins.model[2].weight.grad.eq(1).all()

        def use_the_wrapper():
            twins.zero_grad()
            with pytest.raises(RuntimeError, match="a forked process cannot use its parent's group"):
                net_loss(twins.wrapped, me.rank, -1).backward()

        for in_place in (False, True):
            twins = Twins(me, wide_net(), bucket_cap_mb=1000, gradient_as_bucket_view=in_place).train(net_loss)
            for work in (train_alone, use_the_wrapper):
                in_a_fork(work)
                twins.check()


@on_ranks(3)
def test_views_keep_one_buffer_after_a_backward_that_raised(me):
    wrapped = bucketline.DistributedDataParallel(Sums(1 << 20), gradient_as_bucket_view=True)

    def settled_bytes():
        for _ in range(3):
            step_to(wrapped, 1)
        dist.barrier()
        return shared_bytes()

    before, is_ahead = settled_bytes(), me.folder / "rank 1 is in the next step"
    dist.barrier()
    if me.rank == 1:
        with wrapped.module.all[0].register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
            step_to(wrapped, 1)
        # The failed step still has its buffer, so this one takes another.
        with wrapped.module.all[0].register_hook(lambda _: is_ahead.touch()):
            step_to(wrapped, 1)
    else:
        while not is_ahead.exists():
            time.sleep(0.01)
        with pytest.raises(RuntimeError, match="rank 1"):
            step_to(wrapped, 1)
        step_to(wrapped, 1)
    assert settled_bytes() < before + (2 << 20)
