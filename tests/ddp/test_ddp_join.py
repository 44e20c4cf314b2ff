"""Ranks with different numbers of batches."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.checkpoint import checkpoint

from bucketline import DistributedDataParallel
from ranks import assert_same_on_all_ranks, cases_on_ranks, on_ranks
from reference import ONE_EACH, Branches, Tagger, batch, net_loss, small_net, tagger_loss, wide_net


def train_unevenly(me, model, loss, counts, accumulate=1, divide=True, hook=None, **options):
    """Rank r has `counts[r]` steps. Every rank must end with the parameters that one process reaches."""
    reference, wrapped = copy.deepcopy(model), DistributedDataParallel(model, **options)
    if hook:
        wrapped.register_comm_hook(None, hook)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with wrapped.join(divide):
        for step in range(counts[me.rank]):
            optimizer.zero_grad()
            for left in reversed(range(accumulate)):
                with wrapped.no_sync() if left else contextlib.nullcontext():
                    loss(wrapped, me.rank, step * accumulate + left).backward()
            optimizer.step()

    optimizer = torch.optim.SGD(reference.parameters(), 0.1)
    for step in range(max(counts)):
        active = [rank for rank, count in enumerate(counts) if step < count]
        optimizer.zero_grad()
        for rank in active:
            for left in range(accumulate):
                (loss(reference, rank, step * accumulate + left) / len(counts if divide else active)).backward()
        optimizer.step()
    torch.testing.assert_close(list(model.parameters()), list(reference.parameters()))
    assert_same_on_all_ranks(model.state_dict().values())


def with_buffers():
    return nn.Sequential(wide_net(), nn.BatchNorm1d(3))


@cases_on_ranks()
class TestJoin:
    def test_either_divisor(me):
        for divide in (True, False):
            train_unevenly(me, wide_net(), net_loss, [4, 1, 3], divide=divide, bucket_cap_mb=ONE_EACH)
            train_unevenly(me, Tagger(), tagger_loss, [1, 4, 0], divide=divide)

    def test_rank_0_has_no_input_and_there_are_buffers(me):
        train_unevenly(me, with_buffers(), net_loss, [0, 2, 4], gradient_as_bucket_view=True)

    def test_accumulation(me):
        train_unevenly(me, with_buffers(), net_loss, [1, 3, 2], accumulate=2)

    def test_parameters_first_used_after_a_rank_has_joined(me):
        def loss(model, rank, number):
            return model(torch.tensor([rank, number]), [0, rank + number // 2])

        model = Branches(*(nn.Embedding(5, 3, sparse=index % 2 == 1) for index in range(5)))
        for hook in (None, default_hooks.allreduce_hook):
            train_unevenly(me, copy.deepcopy(model), loss, [1, 3, 5], hook=hook, find_unused_parameters=True)

    def test_a_checkpoint_around_the_wrapper(me):
        def loss(model, rank, number):
            return checkpoint(model, batch(rank, number), use_reentrant=False).sin().mean()

        train_unevenly(me, with_buffers(), loss, [1, 3, 2])

    def test_cleared_gradients_stay_clear_for_the_next_epoch(me):
        for view in (False, True):
            wrapped = DistributedDataParallel(wide_net(), gradient_as_bucket_view=view)
            for epoch in range(2):
                with wrapped.join():
                    for number in range(2 + (me.rank + epoch) % 3):
                        net_loss(wrapped, me.rank, number).backward()
                        wrapped.zero_grad(set_to_none=False)
                assert not any(parameter.grad.any() for parameter in wrapped.parameters())

    def test_an_exception_in_backward_after_a_rank_has_joined(me):
        wrapped = DistributedDataParallel(small_net())
        wrapped.module[0].weight.register_hook(lambda grad: 1 / 0 if (me.rank, number) == (2, 2) else grad)
        with wrapped.join():
            for number in range(4 if me.rank else 1):
                with pytest.raises((ZeroDivisionError, RuntimeError)) if number == 2 else contextlib.nullcontext():
                    net_loss(wrapped, me.rank, number).backward()
        assert [step["step"] for step in wrapped.timings()] == [0, 1, 3]

    def test_a_sharded_optimizer_steps_a_joined_ranks_shard_with_the_others_gradients(me):
        for view in (False, True):
            model = wide_net()
            reference, wrapped = copy.deepcopy(model), DistributedDataParallel(model, gradient_as_bucket_view=view)
            ours = ZeroRedundancyOptimizer(wrapped.parameters(), torch.optim.SGD, lr=0.5)
            with Join([wrapped, ours]):
                for number in range(1 + 2 * me.rank):
                    ours.zero_grad()
                    net_loss(wrapped, me.rank, number).backward()
                    ours.step()
            for number in range(2 * me.size - 1):
                reference.zero_grad()
                for rank in (rank for rank in range(me.size) if number <= 2 * rank):
                    (net_loss(reference, rank, number) / me.size).backward()
                torch.optim.SGD(reference.parameters(), lr=0.5).step()
            torch.testing.assert_close(model.state_dict(), reference.state_dict())

    def test_throwing_on_early_termination(me):
        wrapped = DistributedDataParallel(small_net())
        with pytest.raises(RuntimeError, match="exhausted"), wrapped.join(throw_on_early_termination=True):
            for number in range(2 + me.rank):
                net_loss(wrapped, me.rank, number).backward()
        assert len(wrapped.timings()) == 2

    def test_a_disabled_join(me):
        wrapped = DistributedDataParallel(small_net())
        with wrapped.join(enable=False):
            net_loss(wrapped, me.rank, 0).backward()
        assert_same_on_all_ranks(parameter.grad for parameter in wrapped.parameters())


@on_ranks(3)
def test_a_sharded_optimizer_does_not_apply_scaled_gradients_on_a_joined_rank(me):
    wrapped, scaler = DistributedDataParallel(small_net()), torch.amp.GradScaler("cpu")
    optimizer = ZeroRedundancyOptimizer(wrapped.parameters(), torch.optim.SGD, lr=0.5)
    with (
        pytest.raises(RuntimeError, match="has not unscaled" if me.rank == 0 else "rank [012]"),
        Join([wrapped, optimizer]),
    ):
        for number in range(2 if me.rank else 1):
            scaler.scale(net_loss(wrapped, me.rank, number)).backward()
            scaler.step(optimizer)
            scaler.update()
    # Otherwise the others would wait for rank 0 until their timeout.
    dist.destroy_process_group()
