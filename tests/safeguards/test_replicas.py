"""Ranks whose weights have come to differ raise, and ranks that only seem to do not."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local_sgd
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.checkpoint import checkpoint

import bucketline
from ranks import cases_on_ranks, on_ranks, seeded
from reference import Custom, batch, small_net, wide_net


def loss_of(model, rank, number):
    return model(batch(rank, number).to(next(model.parameters()).dtype)).sin().mean()


def train(me, wrapped, optimizer, steps, before_step=lambda _: None, loss=loss_of):
    for step in steps:
        optimizer.zero_grad()
        loss(wrapped, me.rank, step).backward()
        before_step(step)
        optimizer.step()


def wrap(model, lr=0.1, **options):
    wrapped = bucketline.DistributedDataParallel(model, **options)
    return wrapped, torch.optim.SGD(wrapped.parameters(), lr)


def large_net():
    return nn.Sequential(nn.Linear(6, 1000), nn.Tanh(), nn.Linear(1000, 1000), nn.Tanh(), nn.Linear(1000, 3))


@cases_on_ranks(3)
class TestDifferences:
    def test_another_learning_rate_raises_within_three_steps_and_says_all(me):
        for dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16):
            wrapped, optimizer = wrap(wide_net().to(dtype))
            train(me, wrapped, optimizer, range(4))
            optimizer.param_groups[0]["lr"] = 1.0 if me.rank == 2 else 0.1
            with pytest.raises(RuntimeError, match=r"before step [56], \d\.\w+ was not the same on rank 2 as") as error:
                train(me, wrapped, optimizer, range(4, 7))
            for words in ("last found equal before step", "learning rate", "check_replicas=False", "REPLICAS=0"):
                assert words in str(error.value)

    def test_a_fine_tuning_rate_that_differs_late_in_a_run(me):
        wrapped = bucketline.DistributedDataParallel(large_net())
        optimizer = torch.optim.Adam(wrapped.parameters(), 1e-5)
        train(me, wrapped, optimizer, range(20))
        optimizer.param_groups[0]["lr"] *= 1.5 if me.rank == 0 else 1
        with pytest.raises(RuntimeError, match=r"on rank 0 as on the other ranks.* equal before step 20\."):
            train(me, wrapped, optimizer, range(3))

    def test_an_optimizer_step_that_one_rank_leaves_out(me):
        wrapped, optimizer = wrap(wide_net())
        with pytest.raises(RuntimeError, match=r"before step 3, .* on rank 1 "):
            for step in range(5):
                optimizer.zero_grad()
                loss_of(wrapped, me.rank, step).backward()
                if (me.rank, step) != (1, 2):
                    optimizer.step()

    def test_a_job_whose_forwards_with_gradients_all_run_inside_backward(me):
        def loss(model, rank, number):
            return checkpoint(model, batch(rank, number).requires_grad_(), use_reentrant=True).sin().mean()

        wrapped, optimizer = wrap(small_net(), lr=0.2 if me.rank == 1 else 0.1)
        with pytest.raises(RuntimeError, match="not the same on rank 1 "):
            train(me, wrapped, optimizer, range(3), loss=loss)

    def test_momentum_after_join(me):
        wrapped = bucketline.DistributedDataParallel(small_net())
        optimizer = torch.optim.SGD(wrapped.parameters(), 0.1, momentum=0.9)
        with wrapped.join():
            train(me, wrapped, optimizer, range(2 if me.rank == 1 else 6))
        with pytest.raises(RuntimeError, match=r"on rank 1 .*after join"):
            train(me, wrapped, optimizer, range(3))

    def test_one_damaged_element_raises_within_100_steps(me):
        for damage, place in [(1e-3, (0, 0)), (float("nan"), (999, 999))]:
            wrapped, optimizer = wrap(large_net(), lr=1e-3)
            train(me, wrapped, optimizer, range(2))
            if me.rank == 1:
                wrapped.module[2].weight.data[place] += damage
            with pytest.raises(RuntimeError, match=r"2\.weight was not the same on rank 1 "):
                for _ in range(100):
                    wrapped(batch(0, 0)).sum().backward()
                    # So that the damage does not spread.
                    optimizer.zero_grad()
                    optimizer.step()

    def test_a_damaged_element_with_two_backwards_for_each_forward(me):
        for row in (0, 5, 10, 15):
            wrapped, optimizer = wrap(large_net(), lr=0)
            wrapped.module[2].weight.data[row * 2 + 30, 0] += me.rank == 1
            with pytest.raises(RuntimeError, match=r"2\.weight was not the same on rank 1 "):
                for _ in range(100):
                    loss = wrapped(batch(0, 0)).sum()
                    loss.backward(retain_graph=True)
                    loss.backward()
                    optimizer.step()

    def test_a_large_table_whose_rate_differs(me):
        table = nn.Embedding(2_000_000, 4, sparse=True)
        wrapped, optimizer = wrap(table, lr=0.2 if me.rank == 2 else 0.1)
        with pytest.raises(RuntimeError, match="weight was not the same on rank 2 "):
            train(
                me,
                wrapped,
                optimizer,
                range(3),
                loss=lambda model, rank, step: model(torch.tensor([10**6 + step])).sum(),
            )

    def test_under_pytorchs_compressing_hook(me):
        wrapped, optimizer = wrap(small_net(), lr=0.1 + 0.1 * (me.rank == 1))
        wrapped.register_comm_hook(None, default_hooks.fp16_compress_hook)
        with pytest.raises(RuntimeError, match="on rank 1 "):
            train(me, wrapped, optimizer, range(3))

    def test_a_later_error_gives_the_step_at_which_a_rank_dropped_a_backward(me):
        wrapped, optimizer = wrap(small_net())
        with pytest.raises(
            RuntimeError, match=r"(?s)replicas differ.*parted at step 2, for which rank 1 made 2 .*skip_batch"
        ):
            for number in range(8):
                optimizer.zero_grad()
                optimizer.param_groups[0]["lr"] = 1 / (1 + number)
                loss = loss_of(wrapped, me.rank, number)
                if (me.rank, number) != (1, 2):
                    loss.backward()
                    optimizer.step()


def assert_trained(wrapped, steps):
    assert wrapped.timings(1)[0]["step"] == steps - 1


@cases_on_ranks(3)
class TestNoAlarm:
    def test_weights_that_each_rank_moves_and_moves_back(me):
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            model = wide_net().to(dtype)
            nn.init.zeros_(model[2].bias)
            wrapped, optimizer = wrap(model, lr=0.01)
            for step in range(200):
                moves = [
                    0.02 * torch.randn(each.shape, generator=seeded(me.rank, step)).to(dtype)
                    for each in model.parameters()
                ]
                optimizer.zero_grad()
                torch._foreach_add_([each.data for each in model.parameters()], moves)
                loss_of(wrapped, me.rank, step).backward()
                torch._foreach_sub_([each.data for each in model.parameters()], moves)
                optimizer.step()
            everyone = [torch.empty_like(model[2].weight) for _ in range(me.size)]
            dist.all_gather(everyone, model[2].weight.detach())
            assert not everyone[0].equal(everyone[1])

    def test_such_weights_where_the_optimizer_does_not_step_after_every_backward(me):
        wrapped, optimizer = wrap(small_net())
        weight = wrapped.module[2].bias.data
        for step in range(9):
            kept = weight.clone()
            weight += me.rank
            loss_of(wrapped, me.rank, step).backward()
            weight.copy_(kept)
            if step % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
        assert_trained(wrapped, 9)

    def test_weights_that_are_averaged_after_each_optimizer_step(me):
        wrapped, optimizer = wrap(small_net(), lr=0.1 * (1 + me.rank))
        for step in range(5):
            train(me, wrapped, optimizer, [step])
            for weight in wrapped.parameters():
                dist.all_reduce(weight.data, dist.ReduceOp.AVG)
        assert_trained(wrapped, 5)

    def test_a_sharded_optimizer(me):
        wrapped = bucketline.DistributedDataParallel(wide_net())
        train(me, wrapped, ZeroRedundancyOptimizer(wrapped.parameters(), torch.optim.Adam, lr=0.01), range(5))
        assert_trained(wrapped, 5)

    def test_ignored_and_frozen_parameters_of_a_ranks_own(me):
        model = Custom(lambda model, x: model.net(x * model.own * model.frozen), net=small_net())
        model.own, model.frozen = nn.Parameter(torch.ones(6)), nn.Parameter(torch.ones(6), requires_grad=False)
        model._ddp_params_and_buffers_to_ignore = ["own"]
        wrapped, optimizer = wrap(model)
        train(me, wrapped, optimizer, range(5), lambda _: model.frozen.add_(me.rank))
        assert_trained(wrapped, 5)

    def test_other_weights_that_one_rank_evaluates(me):
        wrapped, optimizer = wrap(small_net())
        for step in range(5):
            train(me, wrapped, optimizer, [step])
            if me.rank == 0:
                kept = [weight.data for weight in wrapped.parameters()]
                for weight in wrapped.parameters():
                    weight.data = torch.zeros_like(weight)
                with torch.no_grad():
                    wrapped(batch(0, 0))
                for weight, values in zip(wrapped.parameters(), kept, strict=True):
                    weight.data = values
        assert_trained(wrapped, 5)

    def test_local_steps_under_their_hook(me):
        subgroup = dist.new_subgroups(1)[0]
        for hook in (local_sgd.post_localSGD_hook, default_hooks.fp16_compress_wrapper(local_sgd.post_localSGD_hook)):
            wrapped, optimizer = wrap(small_net())
            wrapped.register_comm_hook(local_sgd.PostLocalSGDState(None, subgroup, 1), hook)
            train(me, wrapped, optimizer, range(5))
            assert_trained(wrapped, 5)

    def test_weights_that_are_nan_on_all_ranks(me):
        wrapped, optimizer = wrap(small_net(), lr=float("inf"))
        train(me, wrapped, optimizer, range(4))
        assert wrapped.module[0].weight.isnan().all()


@on_ranks(3)
def test_the_check_is_turned_off_by_its_argument_or_the_environment(me):
    def differ(**options):
        wrapped, optimizer = wrap(small_net(), lr=0.1 * me.rank, **options)
        train(me, wrapped, optimizer, range(4))

    differ(check_replicas=False)
    os.environ["BUCKETLINE_CHECK_REPLICAS"] = "0"
    differ()
    with pytest.raises(RuntimeError, match="replicas differ"):
        differ(check_replicas=True)
    with pytest.raises(TypeError, match="check_replicas must be True or False"):
        differ(check_replicas="no")
    os.environ["BUCKETLINE_CHECK_REPLICAS"] = "never"
    with pytest.raises(ValueError, match="BUCKETLINE_CHECK_REPLICAS must be 1 or 0, not 'never'"):
        differ()


@on_ranks(3)
@pytest.mark.parametrize(("idle_optimizer", "found_at"), [("dropped", 1), ("kept", 257)])
def test_clipping_by_a_ranks_own_value_without_an_optimizer(me, idle_optimizer, found_at):
    wrapped, idle = bucketline.DistributedDataParallel(small_net()), torch.optim.SGD(small_net().parameters())
    idle.cycle = idle
    if idle_optimizer == "dropped":
        del idle
    with pytest.raises(RuntimeError, match=rf"before step {found_at}, .* on rank 0 and rank 2 as on rank 1"):
        for step in range(300):
            wrapped.zero_grad()
            loss_of(wrapped, me.rank, step).backward()
            for weight in wrapped.parameters():
                weight.data -= 1e-3 * weight.grad / (1 + me.rank)
