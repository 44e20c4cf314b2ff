"""Gradients are views of shared memory. Neither keeping one nor forking may make that show."""

import multiprocessing
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from ranks import cases_on_ranks
from reference import Twins, net_loss, wide_net


def shared_bytes():
    """What the files of this process's groups hold, for all ranks."""
    files = [path for path in Path("/proc/self/fd").iterdir() if "memfd:bucketline" in os.path.realpath(path)]
    return sum({status.st_ino: status.st_blocks * 512 for status in map(os.stat, files)}.values())


def in_a_fork(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join()
    assert child.exitcode == 0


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
