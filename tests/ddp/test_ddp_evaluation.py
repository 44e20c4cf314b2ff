"""Evaluating a model with buffers on rank 0 alone, or on all ranks."""

import contextlib
import copy
import itertools
import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from bucketline import DistributedDataParallel
from bucketline._ddp import snapshots
from ranks import assert_same_on_all_ranks, cases_on_ranks, free_port, on_ranks, run_ranks
from reference import batch, net_loss

MODES = (torch.no_grad, torch.inference_mode)


class Drifting(nn.Module):
    """Even in training its output depends on a buffer, which every forward in that mode moves."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4))
        self.register_buffer("centre", torch.zeros(6))

    def forward(self, x):
        if self.training:
            self.centre += x.mean(0)
        return self.net(x - self.centre)


def train(model, rank, numbers):
    optimizer = torch.optim.SGD(model.train().parameters(), 0.1)
    for number in numbers:
        optimizer.zero_grad()
        net_loss(model, rank, number).backward()
        optimizer.step()


def assert_same_state(ours, theirs):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def rank_0_first(me, evaluate):
    """Rank 0 has finished before the others begin."""
    result = evaluate() if me.rank == 0 else None
    dist.barrier()
    with mock.patch.object(snapshots, "_WAIT_FOR_RANK_0_S", 0.01):
        return evaluate() if me.rank else result


def rank_0_last(me, evaluate):
    time.sleep(0.2 if me.rank == 0 else 0)
    return evaluate()


def evaluate_on_rank_0_between_epochs(me):
    for mode, barrier in itertools.product(MODES, (True, False)):
        wrapped, undisturbed = DistributedDataParallel(Drifting()), DistributedDataParallel(Drifting())
        for epoch in range(3):
            if me.rank == 0:
                with mode():
                    for number in range(2):
                        assert wrapped.eval()(batch(0, number)).equal(undisturbed.module.eval()(batch(0, number)))
            if barrier:
                dist.barrier()
            for model in (wrapped, undisturbed):
                train(model, me.rank, [2 * epoch, 2 * epoch + 1])
            assert_same_state(wrapped, undisturbed)


def after_rank_0_has_evaluated_an_average(me, wrapped):
    """Returns the buffer that rank 0 has restored."""
    train(wrapped, me.rank, range(2))
    dist.broadcast(restored := wrapped.module.centre.clone(), 0)
    wrapped.eval()
    if me.rank == 0:
        with torch.no_grad():
            wrapped.module.centre.data.fill_(7)
            wrapped(batch(0, 0))
            wrapped.module.centre.data.copy_(restored)
    dist.barrier()
    return restored


def all_evaluate_after_rank_0_has_evaluated_an_average(me):
    wrapped = DistributedDataParallel(Drifting())
    for late_rank in (0, 2):
        restored = after_rank_0_has_evaluated_an_average(me, wrapped)
        time.sleep(0.2 * (me.rank == late_rank))
        for number in range(3):
            with torch.no_grad():
                assert_same_on_all_ranks([wrapped(batch(0, number))])
        assert wrapped.module.centre.equal(restored)


@on_ranks(backend="gloo", timeout=20)
def test_rank_0_alone_on_gloo(me):
    evaluate_on_rank_0_between_epochs(me)
    all_evaluate_after_rank_0_has_evaluated_an_average(me)


def test_a_snapshot_in_a_tcp_store_that_ends_with_rank_0():
    def job(me):
        dist.init_process_group("bucketline", f"tcp://127.0.0.1:{port}", rank=me.rank, world_size=me.size)
        model = Drifting()
        model.register_buffer("longer_than_a_value", torch.arange(2_500_000.0) + me.rank)
        wrapped = DistributedDataParallel(model, init_sync=False)
        with torch.no_grad():
            rank_0_first(me, lambda: wrapped(batch(0, 0)))
        assert model.longer_than_a_value.equal(torch.arange(2_500_000.0))
        constant = DistributedDataParallel(Drifting().eval())
        net_loss(constant, me.rank, 0).backward()
        train(wrapped, me.rank, [0])
        dist.barrier()
        if me.rank == 0:
            os._exit(0)
        with pytest.raises(dist.DistError):
            dist.group.WORLD.get_group_store().wait(["a key that never comes"])
        with torch.no_grad():
            assert constant(batch(0, 0)).equal(constant.module(batch(0, 0)))
            with pytest.raises(RuntimeError, match="would evaluate with its own centre"):
                wrapped.eval()(batch(0, 0))

    port = free_port()
    run_ranks(job, backend=None, dies=[0])


@cases_on_ranks()
class TestEvaluation:
    def test_rank_0_alone(me):
        evaluate_on_rank_0_between_epochs(me)

    def test_buffers_that_rank_0_has_swapped_in_for_itself_reach_no_other(me):
        all_evaluate_after_rank_0_has_evaluated_an_average(me)

    def test_rank_0_raises_if_the_others_have_gone_on_with_buffers_that_it_has_replaced(me):
        wrapped = DistributedDataParallel(Drifting())
        after_rank_0_has_evaluated_an_average(me, wrapped)
        with torch.no_grad(), mock.patch.object(snapshots, "_WAIT_FOR_RANK_0_S", 0.01):
            if me.rank:
                wrapped(batch(0, 0))
                dist.send(torch.ones(1), 0)
                return
            for rank in range(1, me.size):
                dist.recv(torch.ones(1), rank)
            with pytest.raises(RuntimeError, match=r"rank 0 came to this evaluation more than 0\.01 s after"):
                wrapped(batch(0, 0))

    def test_rank_0_leaves_no_more_snapshots_once_all_have_read_one(me):
        wrapped, keys = DistributedDataParallel(Drifting().eval()), []
        with torch.no_grad():
            rank_0_first(me, lambda: wrapped(batch(0, 0)))
            for number in range(3):
                dist.barrier()
                wrapped(batch(0, number))
                keys.append(dist.group.WORLD.get_group_store().num_keys())
        assert len(set(keys)) == 1

    def test_the_log_of_snapshots_keeps_equal_entries_that_ranks_make_at_once(me):
        shared, read = snapshots.Snapshots(dist.group.WORLD, "test"), snapshots._Event.READ
        for collectives in range(300):
            dist.barrier()
            shared._append("evaluation", snapshots._Entry(read, collectives))
        dist.barrier()
        assert len(shared._log("evaluation")) == 300 * me.size

    def test_all_ranks_get_what_pytorchs_wrapper_gives_whoever_comes_first(me):
        for order, mode, training in itertools.product((rank_0_first, rank_0_last), MODES, (False, True)):
            ours, theirs = DistributedDataParallel(Drifting()), nn.parallel.DistributedDataParallel(Drifting())
            # Under one hook, both sum the ranks' gradients with the same bits.
            for model in (ours, theirs):
                model.register_comm_hook(None, dist.algorithms.ddp_comm_hooks.default_hooks.allreduce_hook)
            for epoch in range(2):
                for model in (ours, theirs):
                    train(model, me.rank, [epoch])
                    model.train(training).module.centre.add_(me.rank)
                assert_same_state(ours, theirs)
                with mode():
                    result = order(me, lambda ours=ours: [ours(batch(me.rank, number)) for number in range(2)])
                with torch.no_grad():
                    expected = [theirs(batch(me.rank, number)) for number in range(2)]
                torch.testing.assert_close(result, expected, rtol=0, atol=0)
                assert_same_state(ours, theirs)

    def test_a_snapshot_holds_buffers_of_any_kind(me):
        def buffers(rank):
            return {
                "strided": torch.full((3, 4), rank == 0).t(),
                "empty": torch.ones(0, 2),
                "sparse": torch.eye(4)[: rank + 1].sum(0).to_sparse(),
            }

        model = Drifting()
        for name, buffer in buffers(me.rank).items():
            model.register_buffer(name, buffer)
        wrapped = DistributedDataParallel(model, init_sync=False)
        with torch.inference_mode():
            rank_0_first(me, lambda: wrapped(batch(0, 0)))
        torch.testing.assert_close({name: getattr(model, name) for name in buffers(0)}, buffers(0))

    def test_a_checkpoint_loaded_after_rank_0_has_evaluated_stays(me):
        wrapped = DistributedDataParallel(Drifting())
        best = copy.deepcopy(wrapped.module)
        train(wrapped, me.rank, range(2))
        with torch.no_grad():
            if me.rank == 0:
                wrapped.eval()(batch(0, 0))
            dist.barrier()
            wrapped.module.load_state_dict(best.state_dict())
            wrapped.eval()(batch(0, 0))
        assert_same_state(wrapped.module, best)

    def test_rank_0_alone_between_a_forward_and_its_backward(me):
        wrapped = DistributedDataParallel(Drifting())
        for number in range(3):
            loss = net_loss(wrapped.train(), me.rank, number)
            if me.rank == 0:
                with torch.no_grad():
                    wrapped.eval()(batch(0, 0))
            loss.backward()
        assert_same_on_all_ranks(parameter.grad for parameter in wrapped.parameters())

    def test_rank_0_alone_between_epochs_under_join(me):
        wrapped = DistributedDataParallel(Drifting())
        for epoch in range(3):
            with wrapped.join():
                train(wrapped, me.rank, range((me.rank + epoch) % 3))
            if me.rank == 0:
                with torch.no_grad():
                    wrapped.eval()(batch(0, 0))
            assert_same_on_all_ranks(wrapped.state_dict().values())

    def test_rank_0_alone_after_a_join_that_threw(me):
        wrapped = DistributedDataParallel(Drifting())
        with contextlib.suppress(RuntimeError), wrapped.join(throw_on_early_termination=True):
            train(wrapped, me.rank, range(1 + me.rank))
        if me.rank == 0:
            with torch.no_grad():
                assert wrapped.eval()(batch(0, 0)).equal(wrapped.module(batch(0, 0)))
        dist.barrier()

    def test_another_rank_alone_gets_the_buffers_with_the_next_forward_of_the_rest(me):
        wrapped, undisturbed = DistributedDataParallel(Drifting()), DistributedDataParallel(Drifting())
        for number in range(3):
            if me.rank == 1:
                with torch.no_grad():
                    wrapped.eval()(batch(0, 0))
            for model in (wrapped, undisturbed):
                train(model, me.rank, [number])
        assert_same_state(wrapped, undisturbed)

    def test_a_reentrant_checkpoint_around_the_wrapper_gets_new_buffers_in_each_step(me):
        wrapped = DistributedDataParallel(Drifting().eval())
        for number, order in enumerate([rank_0_first, rank_0_first, rank_0_last, rank_0_first]):
            wrapped.module.centre.fill_(number + me.rank)
            x = batch(me.rank, number).requires_grad_()
            order(me, lambda x=x: checkpoint(wrapped, x, use_reentrant=True)).sum().backward()
            assert wrapped.module.centre.eq(number).all()

    def test_a_buffer_that_differs_from_rank_0s_is_named(me):
        wrapped = DistributedDataParallel(Drifting())
        wrapped.module.centre = torch.zeros(1 if me.rank else 6)

        def evaluate():
            if me.rank == 0:
                return wrapped(batch(0, 0))
            with pytest.raises(RuntimeError, match=rf"centre is float32\[6\] on rank 0 and .*\[1\] on rank {me.rank}"):
                wrapped(batch(0, 0))

        with torch.no_grad():
            rank_0_first(me, evaluate)

    def test_training_adds_no_exchange_and_evaluations_leave_no_keys_behind(me):
        wrapped, store = DistributedDataParallel(Drifting()), dist.group.WORLD.get_group_store()
        keys = []
        for number in range(4):
            train(wrapped, me.rank, [number])
            with torch.no_grad():
                rank_0_first(me, lambda: wrapped(batch(0, 0)))
            keys.append(store.num_keys())
            before = wrapped.reducer.native.count_exchanges()
            loss = net_loss(wrapped, me.rank, number)
            assert wrapped.reducer.native.count_exchanges() == before + 1
            loss.backward()
        assert len(set(keys)) == 1

    def test_a_rank_can_match_a_forward_that_it_does_not_run(me):
        wrapped = DistributedDataParallel(Drifting().eval())
        for number in range(2):
            wrapped.module.centre.fill_(number + me.rank)
            wrapped._match_forward() if me.rank == 1 else wrapped(batch(0, 0))
            assert wrapped.module.centre.eq(number).all()
