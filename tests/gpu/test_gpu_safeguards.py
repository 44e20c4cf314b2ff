"""The check of the replicas, weights, skipped batches and NaNs, where a device does the arithmetic."""

import logging

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import bucketline
from card import SEVERAL, assert_same_on_all_cards, cases_on_cards
from given import FEW_SHAPES, FLOATS, assert_near, dense, exact_mean, reduced, rows, wrap
from ranks import CUSTOM_TOP_K

TABLE = (20, 4)


def gradients_of(rank, step, dtype=torch.float32):
    return [*dense(rank, step, dtype=dtype), rows(rank, step, TABLE, 6, dtype)]


def weighted_mean(me, step, weights, dtype=torch.float32):
    shares = [weight * me.size / sum(weights) for weight in weights]
    of_ranks = [gradients_of(rank, step, dtype) for rank in range(me.size)]
    return exact_mean([[each.double() * share for each in own] for own, share in zip(of_ranks, shares, strict=True)])


def spoilt(me, step, at):
    gradients = gradients_of(me.rank, step)
    if me.rank == 1:
        gradients[at] = gradients[at] * float("inf")
    return gradients


@cases_on_cards(SEVERAL)
class TestSafeguards:
    def test_a_damaged_weight_raises_and_rounding_does_not(me):
        for dtype in FLOATS:
            wrapped = wrap(dtype=dtype)
            weight = wrapped.module.weights[4]
            weight.data.copy_(dense(0, 0, dtype=dtype)[4] * (1 + me.rank * torch.finfo(dtype).eps / 2))
            for step in range(12):
                reduced(wrapped, dense(me.rank, step, dtype=dtype))
            weight.data[4095] += 100 * (me.rank == 1)
            with pytest.raises(RuntimeError, match=r"weights\.4 was not the same on rank 1 "):
                # A busy device's sketches come some steps late.
                for step in range(100):
                    reduced(wrapped, dense(me.rank, step, dtype=dtype))

    def test_weights(me):
        for dtype, options in [
            (torch.float32, {}),
            (torch.float32, {"gradient_as_bucket_view": True}),
            (torch.float32, {"reduction": bucketline.Policy("top-k", fraction=1)}),
            (torch.float32, {"reduction": bucketline.Policy(CUSTOM_TOP_K, fraction=1)}),
            (torch.bfloat16, {}),
            (torch.float16, {}),
            (torch.float16, {"gradient_as_bucket_view": True}),
        ]:
            wrapped = wrap([*FEW_SHAPES, TABLE], dtype, **options)
            for step, (first, others) in enumerate([(3, 3), (1, 9), (200_000, 70_000), (0, 1), (1, 1)]):
                weights = [first, *[others] * (me.size - 1)]
                wrapped.set_weight(weights[me.rank])
                results = reduced(wrapped, gradients_of(me.rank, step, dtype))
                assert_near(results, weighted_mean(me, step, weights, dtype), 8 * torch.finfo(dtype).eps)
                assert_same_on_all_cards(results)

    def test_a_jump_in_the_weights_does_not_overflow_f16(me):
        wrapped, large = wrap([(8,)], torch.float16, on_nonfinite="raise"), [torch.full((8,), 20000.0).half()]
        for weight in (1, 100, 300, 1500, 3, 4096, 1):
            wrapped.set_weight(weight * (1 + me.rank))
            assert_near(reduced(wrapped, large), large, 4e-3)

    def test_a_late_weight_that_f16_views_cannot_take_raises(me):
        wrapped = wrap(dtype=torch.float16, gradient_as_bucket_view=True)
        gradients = dense(0, 0, dtype=torch.float16)
        reduced(wrapped, gradients)
        wrapped.set_weight(1e5)
        with pytest.raises(RuntimeError, match="call set_weight from the first step on"):
            reduced(wrapped, gradients)
        wrapped.set_weight(1e5)
        assert_near(reduced(wrapped, gradients), gradients, 1e-2)

    def test_a_rank_skips_its_batch_also_after_its_backward_raised(me):
        def fail(_):
            raise MemoryError

        wrapped = wrap([*FEW_SHAPES, TABLE], bucket_cap_mb=1e-6)
        for step in range(4):
            wrapped.zero_grad()
            if me.rank:
                wrapped(gradients_of(me.rank, step)).backward()
            else:
                if step % 2:
                    with wrapped.module.weights[1].register_hook(fail), pytest.raises(MemoryError):
                        wrapped(gradients_of(me.rank, step)).backward()
                wrapped.skip_batch()
            results = [weight.grad.cpu() for weight in wrapped.parameters()]
            assert_near(results, weighted_mean(me, step, [0, *[1] * (me.size - 1)]), 1e-6)

    def test_a_nan_is_traced(me):
        for is_hooked in (False, True):
            wrapped = wrap([*FEW_SHAPES, TABLE], on_nonfinite="raise")
            if is_hooked:
                wrapped.register_comm_hook(None, allreduce_hook)
            for step, at in enumerate([3, 4, 6]):
                with pytest.raises(RuntimeError, match=rf"^step {step}: on rank 1, .* that of weights\.{at}$"):
                    reduced(wrapped, spoilt(me, step, at))
            assert all(result is not None for result in reduced(wrapped, gradients_of(me.rank, 0)))

    def test_by_default_a_nan_is_logged_once_the_device_has_got_there(me):
        lines, handler = [], logging.Handler()
        handler.emit = lambda record: lines.append(record.getMessage())
        logging.getLogger("bucketline").addHandler(handler)
        wrapped = wrap([*FEW_SHAPES, TABLE])
        for step in range(4):
            reduced(wrapped, spoilt(me, step, 3) if step == 2 else gradients_of(me.rank, step))
        dist.barrier()
        assert len(lines) == 1 and lines[0].startswith("step 2: on rank 1,") and "weights.3." in lines[0]
