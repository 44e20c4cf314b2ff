"""The loss scaler while ranks run out of input."""

import contextlib
import math
import os

import pytest
import torch
from torch import nn
from torch.distributed.algorithms import Join

import bucketline
from ranks import assert_same_on_all_ranks, on_ranks, run_ranks
from reference import net_loss


class Job:
    """A wrapped model with buffers, and a parameter with its own optimizer that counts the steps that a rank took."""

    def __init__(self, me, wrapper=bucketline.DistributedDataParallel):
        self.me, self.model = me, wrapper(nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3)))
        self.own = nn.Parameter(torch.zeros(()))
        self.optimizers = [torch.optim.SGD(self.model.parameters(), 0.1), torch.optim.SGD([self.own], 1.0)]
        self.scaler = bucketline.GradScaler("cpu", 1024.0)

    def train(self, batches, accumulate=1, no_sync=True, spoiled=()):
        for batch in range(batches):
            steps = (batch + 1) % accumulate == 0
            factor = math.inf if (self.me.rank, batch) in spoiled else 1 / accumulate
            with self.model.no_sync() if no_sync and not steps else contextlib.nullcontext():
                self.scaler.scale(net_loss(self.model, self.me.rank, batch) - self.own * factor).backward()
            if steps:
                for optimizer in self.optimizers:
                    self.scaler.step(optimizer)
                    optimizer.zero_grad()
                self.scaler.update()


@pytest.mark.parametrize(
    ("backend", "wrapper"),
    [
        ("bucketline", bucketline.DistributedDataParallel),
        ("gloo", bucketline.DistributedDataParallel),
        ("gloo", nn.parallel.DistributedDataParallel),
    ],
)
def test_ranks_that_still_train_agree_and_all_end_with_one_scale(backend, wrapper):
    def train(me):
        job = Job(me, wrapper)
        with Join([job.model, job.scaler]):
            job.train([0, 5, 3][me.rank], spoiled=[(2, 1), (1, 3)])
        assert job.own.item() == [0, 3, 2][me.rank]
        assert (job.scaler.get_scale(), job.scaler.state_dict()["_growth_tracker"]) == (256, 1)
        with Join([job.model, job.scaler]):
            job.train([2, 1, 2][me.rank], spoiled=[(0, 1)])
        job.train(2, spoiled=[(1, 0)])
        assert (job.own.item(), job.scaler.get_scale()) == ([2, 5, 4][me.rank], 64)
        assert_same_on_all_ranks(job.model.parameters())

    run_ranks(train, backend=backend)


@pytest.mark.parametrize("no_sync", [True, False])
@on_ranks(3)
def test_forwards_may_outnumber_steps(me, no_sync):
    job = Job(me)
    with Join([job.model, job.scaler]):
        job.train([3, 8, 6][me.rank], accumulate=2, no_sync=no_sync, spoiled=[(2, 4)])
    assert (job.own.item(), job.scaler.get_scale()) == ([1, 3, 2][me.rank], 512)
    assert_same_on_all_ranks(job.model.parameters())


@on_ranks(3)
def test_the_options_of_join_hold(me):
    job = Job(me)
    with pytest.raises(ValueError, match="after the model"):
        Join([job.scaler, job.model])
    with Join([job.model, job.scaler], enable=False):
        job.train(1, spoiled=[(0, 0)])
    with pytest.raises(RuntimeError, match="exhausted"), Join([job.model, job.scaler], throw_on_early_termination=True):
        job.train(1 + me.rank, spoiled=[(1, 0)])
    assert job.scaler.get_scale() == 256


@on_ranks(3)
def test_a_join_without_the_scaler_raises_the_remedy_on_all_ranks(me):
    job = Job(me)
    with job.model.join():
        job.train(2)
    with pytest.raises(RuntimeError, match=r"Join\(\[model, scaler\]\)"), job.model.join():
        job.train(1 + me.rank)


def test_on_gloo_the_ranks_that_still_train_raise_the_remedy():
    def train(me):
        job = Job(me)
        with pytest.raises(RuntimeError) as caught, job.model.join():
            job.train(1 + me.rank, spoiled=[(2, 1)])
        (me.folder / f"error-{me.rank}").write_text(str(caught.value))
        if me.rank != 0:
            # As an uncaught error would, which is what ends the joined rank's wait.
            os._exit(1)
        return [path.read_text() for path in me.folder.glob("error-[12]")]

    errors = run_ranks(train, backend="gloo", dies=(1, 2))[0]
    assert any("1 of 3 ranks" in error and "Join([model, scaler])" in error for error in errors)
