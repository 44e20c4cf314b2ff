"""Communication hooks."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks, post_localSGD_hook
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power

from bucketline import DistributedDataParallel
from ranks import assert_same_on_all_ranks, cases_on_ranks
from reference import (
    ONE_EACH,
    Branches,
    Custom,
    Tagger,
    Twins,
    assert_gradients_match,
    batch,
    net_loss,
    small_net,
    tagger_loss,
    wide_net,
)


def hooked(me, model, hook=default_hooks.allreduce_hook, state=None, **options):
    twins = Twins(me, model, **options)
    twins.wrapped.register_comm_hook(state, hook)
    return twins


def assert_local(twins):
    twins.zero_grad()
    for side in (twins.wrapped, twins.reference):
        net_loss(side, twins.me.rank, 0).backward()
    assert_gradients_match(twins.model, twins.reference)


@cases_on_ranks()
class TestHooks:
    def test_compression(me):
        for hook, tolerance in [
            (default_hooks.fp16_compress_hook, 2e-3),
            (default_hooks.bf16_compress_hook, 2e-2),
            (default_hooks.fp16_compress_wrapper(default_hooks.allreduce_hook), 2e-3),
        ]:
            twins = hooked(me, wide_net(), hook, tolerance=tolerance, bucket_cap_mb=0.01)
            twins.train(net_loss, steps=2).train(net_loss, steps=1, accumulate=2, set_to_none=False)

    def test_built_in_hooks(me):
        for kind in (dist.BuiltinCommHookType.ALLREDUCE, dist.BuiltinCommHookType.FP16_COMPRESS):
            twins = Twins(me, small_net(), tolerance=2e-3)
            twins.wrapped._register_builtin_comm_hook(kind)
            grad = twins.train(net_loss, steps=2).model[0].weight.grad
            assert torch.equal(grad, grad.half().float()) == (kind == dist.BuiltinCommHookType.FP16_COMPRESS)

    def test_power_sgd_learns_with_several_buckets(me):
        for hook in (power.powerSGD_hook, default_hooks.fp16_compress_wrapper(power.powerSGD_hook)):
            state = power.PowerSGDState(None, matrix_approximation_rank=2, start_powerSGD_iter=2)
            twins = hooked(me, wide_net(), hook, state, bucket_cap_mb=0.001)
            optimizer = torch.optim.SGD(twins.model.parameters(), 0.05)
            for number in range(20):
                optimizer.zero_grad()
                net_loss(twins.wrapped, me.rank, number).backward()
                optimizer.step()
            assert (state.iter, len(state.error_dict)) == (20, 3)
            assert net_loss(twins.model, 0, 99) < net_loss(twins.reference, 0, 99) - 0.5
            assert_same_on_all_ranks(twins.model.parameters())

    def test_the_hook_gets_undivided_gradients(me):
        assert_local(hooked(me, wide_net(), debugging_hooks.noop_hook))

    def test_post_local_sgd(me):
        state = post_localSGD_hook.PostLocalSGDState(None, dist.new_subgroups(1)[0], start_localSGD_iter=2)
        assert_local(hooked(me, small_net(), post_localSGD_hook.post_localSGD_hook, state).train(net_loss, steps=2))

    def test_what_a_bucket_shows(me):
        def note(seen, bucket, factor):
            for parameter, gradient in zip(bucket.parameters(), bucket.gradients(), strict=True):
                assert torch.equal(parameter.grad, gradient)
            seen.append((bucket.index(), bucket.is_last()))
            bucket.set_buffer(bucket.buffer() * factor)
            return default_hooks.allreduce_hook(None, bucket)

        seen = []
        twins = Twins(me, small_net(), bucket_cap_mb=ONE_EACH).train(net_loss, steps=2)
        twins.wrapped.register_comm_hook(seen, functools.partial(note, factor=2))
        twins.zero_grad()
        net_loss(twins.wrapped, me.rank, 0).backward()
        (sum(net_loss(twins.reference, rank, 0) for rank in range(3)) * 2 / 3).backward()
        twins.check()
        assert seen == [(0, False), (1, False), (2, False), (3, True)]

    def test_sparse_gradients(me):
        for hook in (default_hooks.allreduce_hook, default_hooks.fp16_compress_hook):
            hooked(me, Tagger(), hook, tolerance=2e-3).train(tagger_loss, steps=2).train(tagger_loss, accumulate=2)

    def test_unused_parameters_and_late_arrivals(me):
        def loss(model, rank, number):
            return model(torch.tensor([rank, number]), {rank % 2, min(number, 2)})

        layers = [nn.Embedding(9, 2, sparse=sparse) for sparse in (False, True, True, False)]
        hooked(me, Branches(*layers), gradient_as_bucket_view=True).train(loss)

    def test_complex_and_transposed_parameters(me):
        weight = nn.Parameter(torch.randn(3, 6, dtype=torch.complex64).t())
        model = Custom(lambda self, x: (x.to(torch.complex64) @ self.weight.conj()).abs(), weight=weight)
        hooked(me, model, default_hooks.fp16_compress_hook, tolerance=2e-3).train(net_loss)
        assert weight.grad.stride() == weight.stride()

    def test_misuse(me):
        wrapped = hooked(me, small_net()).wrapped
        with pytest.raises(RuntimeError, match="once"):
            wrapped.register_comm_hook(None, default_hooks.allreduce_hook)
        with pytest.raises(TypeError, match="callable"):
            copy.deepcopy(wrapped).register_comm_hook(None, 3)
        with pytest.raises(RuntimeError, match="reduction="):
            DistributedDataParallel(small_net(), reduction="mean").register_comm_hook(None, debugging_hooks.noop_hook)

    def test_a_failed_hook_leaves_no_step_unsynchronised(me):
        for hook, error, words in [
            (lambda _, bucket: 1 / 0, ZeroDivisionError, "zero"),
            (lambda _, bucket: bucket.buffer(), RuntimeError, "Future"),
        ]:
            wrapped = hooked(me, small_net(), hook).wrapped
            with pytest.raises(error, match=words):
                wrapped(batch(0, 0)).sum().backward()
            with pytest.raises((error, RuntimeError), match=words):
                wrapped(batch(0, 0)).sum().backward()
