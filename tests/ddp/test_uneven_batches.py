"""`set_weight` and `skip_batch`, against one process that sees the batches that count."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import bucketline
from ranks import CUSTOM_TOP_K, TEST_GUESTS, assert_same_on_all_ranks, cases_on_ranks
from reference import (
    ONE_EACH,
    Branches,
    Custom,
    Raises,
    Tagger,
    Twins,
    batch,
    net_loss,
    small_net,
    tagger_loss,
    wide_net,
)

WEIGHTS = [(1, 9, 30), (5, 5, 5), (200_000, 0, 70_000), (0.25, None, 0), (None, None, None), (0, 0, 3)]


def expect(twins, loss, weights):
    twins.reference.zero_grad()
    for rank, weight in enumerate(weights):
        if weight:
            (loss(twins.reference, rank, twins.batches) * (weight / sum(weights))).backward()
    twins.batches += 1
    twins.check()


def weighted_steps(twins, loss, set_to_none=True):
    for weights in WEIGHTS:
        twins.model.zero_grad(set_to_none)
        if (own := weights[twins.me.rank]) is not None:
            twins.wrapped.set_weight(own)
        # A mean over no tokens is NaN.
        (loss(twins.wrapped, twins.me.rank, twins.batches) * (float("nan") if own == 0 else 1)).backward()
        expect(twins, loss, [1 if weight is None else weight for weight in weights])


def half_loss(model, rank, number):
    return model(batch(rank, number).to(next(model.parameters()).dtype)).float().sin().mean()


@cases_on_ranks(3)
class TestWeights:
    def test_dense_and_sparse_gradients(me):
        for options in [{}, {"bucket_cap_mb": ONE_EACH}, {"gradient_as_bucket_view": True}]:
            weighted_steps(Twins(me, Tagger(), **options), tagger_loss)
            weighted_steps(Twins(me, wide_net(), **options), net_loss)
            weighted_steps(Twins(me, wide_net(), **options), net_loss, set_to_none=False)

    def test_large_weights_do_not_overflow_f16(me):
        weighted_steps(Twins(me, small_net().half(), tolerance=1e-2), half_loss)
        weighted_steps(
            Twins(me, small_net(), tolerance=1e-2, reduction=bucketline.Policy("half", dtype="float16")), net_loss
        )

    def test_a_custom_guest_and_a_hook(me):
        for top_k in ("top-k", CUSTOM_TOP_K):
            weighted_steps(Twins(me, small_net(), reduction=bucketline.Policy(top_k, fraction=1)), net_loss)
        twins = Twins(me, Tagger())
        twins.wrapped.register_comm_hook(None, allreduce_hook)
        weighted_steps(twins, tagger_loss)

    def test_it_holds_for_the_next_synchronised_backward(me):
        def both(model, rank, number):
            return net_loss(model, rank, number) + net_loss(model, rank, number + 100)

        twins = Twins(me, small_net())
        twins.wrapped.set_weight(torch.tensor(me.rank + 1))
        with twins.wrapped.no_sync():
            net_loss(twins.wrapped, me.rank, 0).backward()
        net_loss(twins.wrapped, me.rank, 100).backward()
        expect(twins, both, [1, 2, 3])

    def test_no_gradient_is_set_if_all_are_zero(me):
        twins = Twins(me, Tagger())
        for _ in range(2):
            twins.zero_grad()
            twins.wrapped.set_weight(0)
            tagger_loss(twins.wrapped, me.rank, 0).backward()
            assert all(weight.grad is None for weight in twins.model.parameters())
            twins.train(tagger_loss, steps=1)

    def test_a_parameter_that_only_a_rank_without_weight_uses_keeps_its_earlier_gradient(me):
        def loss(model, rank, number):
            return model(batch(rank, number), [0, 1] if number == 0 or rank == 1 else [0])

        for options in [{}, {"gradient_as_bucket_view": True}]:
            twins = Twins(me, Branches(nn.Linear(6, 3), nn.Linear(6, 3)), **options).train(loss, steps=1)
            earlier = twins.model.layers[1].weight.grad.clone()
            twins.wrapped.set_weight(me.rank != 1)
            loss(twins.wrapped, me.rank, 1).backward()
            torch.testing.assert_close(twins.model.layers[1].weight.grad, earlier)
            assert_same_on_all_ranks(weight.grad for weight in twins.model.parameters())

    def test_a_bad_one_is_refused(me):
        wrapped = bucketline.DistributedDataParallel(small_net())
        for weight in (-1, float("nan"), float("inf")):
            with pytest.raises(ValueError, match="finite and not negative"):
                wrapped.set_weight(weight)
        for weight in ("3", None):
            with pytest.raises(TypeError, match="must be a number"):
                wrapped.set_weight(weight)


def fragile(model, x, fails_in=None):
    hidden = model.norm(model.first(x))
    if fails_in == "forward":
        raise ArithmeticError
    return model.last(Raises.apply(hidden) if fails_in == "backward" else hidden)


def fragile_twins(me, **options):
    parts = {"first": nn.Linear(6, 96), "norm": nn.BatchNorm1d(96), "last": nn.Linear(96, 96)}
    return Twins(me, Custom(fragile, **parts), **options)


def drop_a_batch(twins, when, ranks):
    twins.model.zero_grad()
    if twins.me.rank not in ranks:
        net_loss(twins.wrapped, twins.me.rank, twins.batches).backward()
    else:
        with contextlib.suppress(ArithmeticError):
            output = None if when == "before" else twins.wrapped(batch(0, 0), when)
            if when == "backward":
                output.sum().backward()
        twins.wrapped.skip_batch()
    expect(twins, net_loss, [rank not in ranks for rank in range(twins.me.size)])


@cases_on_ranks(3)
class TestSkips:
    def test_before_or_after_the_forward_or_an_exception(me):
        for options in [{}, {"bucket_cap_mb": ONE_EACH}]:
            for when in ("before", "after", "forward", "backward"):
                twins = fragile_twins(me, **options)
                for ranks in ([1], [], [0], [0, 2], [0, 1, 2], []):
                    drop_a_batch(twins, when, ranks)

    def test_in_place_only_a_backward_that_raised_fails_the_step(me):
        twins = fragile_twins(me, gradient_as_bucket_view=True).train(net_loss)
        for when in ("before", "after", "forward"):
            drop_a_batch(twins, when, [1])
        with pytest.raises(RuntimeError, match="backward raised on rank 1"):
            drop_a_batch(twins, "backward", [1])
        twins.train(net_loss)

    def test_too_late_after_a_backward_that_raised_it_fails_as_on_the_other_ranks(me):
        twins = fragile_twins(me).train(net_loss)
        with pytest.raises(ArithmeticError if me.rank == 1 else RuntimeError):
            twins.wrapped(batch(0, 0), "backward" if me.rank == 1 else None).sum().backward()
        dist.barrier()
        if me.rank == 1:
            with pytest.raises(RuntimeError, match="step 4: backward raised on rank 1"):
                twins.wrapped.skip_batch()
        twins.train(net_loss)

    def test_it_drops_earlier_micro_batches_and_does_nothing_under_no_sync(me):
        def both(model, rank, number):
            return net_loss(model, rank, number) + (0 if rank == 2 else net_loss(model, rank, 100))

        twins = fragile_twins(me)
        with twins.wrapped.no_sync():
            twins.wrapped.skip_batch() if me.rank == 2 else net_loss(twins.wrapped, me.rank, 100).backward()
        twins.wrapped.skip_batch() if me.rank == 1 else net_loss(twins.wrapped, me.rank, 0).backward()
        expect(twins, both, [1, 0, 1])

    def test_a_backward_that_raised_under_no_sync_takes_the_rank_out_unless_it_clears_its_gradients(me):
        def fail(_):
            raise MemoryError

        for clears in (False, True):
            twins = Twins(me, small_net())
            with twins.wrapped.join():
                with twins.wrapped.no_sync():
                    if me.rank == 1:
                        with twins.model[0].weight.register_hook(fail), pytest.raises(MemoryError):
                            net_loss(twins.wrapped, me.rank, 100).backward()
                    twins.wrapped.skip_batch()
                loss = net_loss(twins.wrapped, me.rank, 0)
                if clears:
                    twins.model.zero_grad(set_to_none=False)
                loss.backward()
            expect(twins, net_loss, [1, clears, 1])

    def test_outside_no_sync_after_a_backward_that_raised_inside_it(me):
        for runs_next_forward in (False, True):
            twins = fragile_twins(me)
            with twins.wrapped.join():
                try:
                    with twins.wrapped.no_sync():
                        (twins.wrapped(batch(0, 0), "backward" if me.rank == 1 else None).sum() * 0).backward()
                    net_loss(twins.wrapped, me.rank, 0).backward()
                except ArithmeticError:
                    if runs_next_forward:
                        net_loss(twins.wrapped, me.rank, 0)
                    twins.wrapped.skip_batch()
            expect(twins, net_loss, [1, 0, 1])

    def test_the_replicas_stay_equal_inside_join(me):
        twins = fragile_twins(me)
        optimizer = torch.optim.SGD(twins.model.parameters(), 0.1)
        with twins.wrapped.join():
            for step in range(3 + me.rank):
                optimizer.zero_grad()
                is_skipped = (me.rank, step) in [(1, 1), (2, 3)]
                twins.wrapped.skip_batch() if is_skipped else net_loss(twins.wrapped, me.rank, step).backward()
                optimizer.step()
        assert_same_on_all_ranks(twins.model.parameters())

    def test_after_an_earlier_forward_that_is_not_this_batchs(me):
        twins = fragile_twins(me)
        with twins.wrapped.join():
            with twins.wrapped.no_sync():
                net_loss(twins.wrapped, me.rank, 0).backward()
            drop_a_batch(twins, "before", [1])
        twins.wrapped.eval()(batch(0, 0))
        twins.wrapped.train()
        drop_a_batch(twins, "before", [1])

    def test_the_first_batch_under_a_scaler(me):
        for scaler_class in (torch.amp.GradScaler, bucketline.GradScaler):
            wrapped, scaler = bucketline.DistributedDataParallel(small_net()), scaler_class("cpu")
            optimizer, before = torch.optim.SGD(wrapped.parameters(), 0.1), wrapped.module[0].bias.clone()
            wrapped.skip_batch() if me.rank == 1 else scaler.scale(net_loss(wrapped, me.rank, 0)).backward()
            scaler.step(optimizer)
            scaler.update()
            assert_same_on_all_ranks(wrapped.parameters())
            assert 0 < (wrapped.module[0].bias - before).abs().max() < 1

    def test_a_sum_leaves_the_rank_out(me):
        model = nn.Linear(1, 1, bias=False)
        reduction = bucketline.Policy(TEST_GUESTS / "recipe.wasm", total="sum")
        wrapped = bucketline.DistributedDataParallel(model, reduction=reduction)
        wrapped.skip_batch() if me.rank == 0 else wrapped(torch.ones(1)).backward()
        assert model.weight.grad.item() == 2
