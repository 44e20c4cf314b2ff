"""The policies that are programs, against plain PyTorch. `reduce` also checks that all ranks have the same bits."""

import logging.handlers
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

from bucketline import DistributedDataParallel, Policy
from known_gradients import ALL_IN_ONE, ONE_EACH, Given, gradients, of_all_ranks, reduce
from ranks import TEST_GUESTS, assert_same_on_all_ranks, cases_on_ranks
from reference import batch

# A small tensor, a long vector, and matrices whose sizes are no multiples of a block.
SHAPES = [(7,), (1500,), (70, 90), (40, 5, 3, 3)]


def wrap(reduction, shapes=SHAPES, **options):
    return DistributedDataParallel(Given(shapes), reduction=reduction, **options)


def by_block(values, block, change):
    """Applies `change` to each block of the last dimension."""
    return torch.cat([change(part) for part in values.split(block, -1)], -1)


def quantized(values, bits, block):
    def round_block(part):
        scale = part.abs().amax(-1, keepdim=True) / (2 ** (bits - 1) - 1)
        # A scale travels as a bfloat16, rounded up.
        scale = ((scale.view(torch.int32) + 0xFFFF) >> 16 << 16).view(torch.float32)
        return (part / scale).round() * scale

    return by_block(values, block, round_block)


def largest(values, k, block):
    def cut_block(part):
        places = part.abs().topk(math.ceil(k * part.shape[-1] / block)).indices
        return torch.zeros_like(part).scatter(-1, places, part.gather(-1, places))

    return by_block(values, block, cut_block)


def relative_error(result, expected):
    return ((result - expected).norm() / expected.norm()).item()


def rank_four(rank, step):
    """Matrices of 70 x 90 whose sums have rank 4 at most."""
    return batch(0, 100, 70, 4) @ batch(rank, step, 4, 90)


def adasum(parts):
    if len(parts) == 1:
        return parts[0]
    first, second = (adasum(half) for half in parts.split(math.ceil(len(parts) / 2)))
    dot = (first * second).sum()
    return first * (1 - dot / (2 * first.square().sum())) + second * (1 - dot / (2 * second.square().sum()))


@cases_on_ranks(3)
class TestCompressors:
    def test_quantize_rounds_each_rank_and_then_the_mean(me):
        for bits in range(2, 9):
            wrapped, block = wrap(Policy("quantize", bits=bits)), 256 if bits >= 6 else 64
            residuals = [0] * len(SHAPES)
            for step in range(3):
                results, stacked = reduce(wrapped, gradients(me.rank, step, SHAPES)), of_all_ranks(me, step, SHAPES)
                torch.testing.assert_close(results[0], stacked[0].mean(0))
                for at in range(1, len(SHAPES)):
                    wanted = stacked[at].flatten(1) + residuals[at]
                    sent = quantized(wanted, bits, block)
                    residuals[at] = wanted - sent if bits < 4 else 0
                    difference = (results[at].flatten() - quantized(sent.mean(0), bits, block)).abs()
                    # A value that lies halfway between two levels may go to either.
                    assert (difference > 1e-5).float().mean() < 0.01, bits
                    assert difference.max() <= wanted.abs().max() / (2 ** (bits - 1) - 1), bits

    def test_low_rank_is_a_power_iteration_with_error_feedback(me):
        wrapped, residuals, right = wrap(Policy("low-rank", rank=4), [(70, 90)]), 0, None
        for step in range(4):
            (result,) = reduce(wrapped, gradients(me.rank, step, [(70, 90)]))
            wanted = of_all_ranks(me, step, [(70, 90)])[0].mean(0).double() + residuals
            # The first step starts from the host's noise, so only its result tells the space that it found.
            left = torch.linalg.qr(wanted @ right).Q if step else torch.linalg.svd(result.double()).U[:, :4]
            right = wanted.T @ left
            assert relative_error(result, left @ right.T) < 1e-4
            residuals = wanted - left @ right.T

    def test_low_rank_sends_exactly_what_it_cannot_halve(me):
        shapes = [(5000,), (63, 64), (64, 64)]
        results = reduce(wrap("low-rank", shapes), gradients(me.rank, 0, shapes))
        torch.testing.assert_close(results[:2], [part.mean(0) for part in of_all_ranks(me, 0, shapes)[:2]])
        assert torch.linalg.matrix_rank(results[2], rtol=1e-4) == 16

    def test_low_rank_recovers_from_a_gradient_of_zeros(me):
        wrapped = wrap(Policy("low-rank", rank=4), [(70, 90)])
        assert not reduce(wrapped, [torch.zeros(70, 90)])[0].any()
        (result,) = reduce(wrapped, [rank_four(me.rank, 0)])
        assert relative_error(result, sum(rank_four(rank, 0) for rank in range(me.size)) / me.size) < 1e-3

    def test_low_ranks_quantised_factors_keep_their_precision_step_after_step(me):
        wrapped, errors = wrap(Policy("low-rank", rank=6, bits=8), [(70, 90)]), []
        # Ranks that differ in the same way in each step, as they do when each has its own kind of data.
        mean = sum(rank_four(rank, 0) for rank in range(me.size)) / me.size
        for _ in range(60):
            errors.append(relative_error(reduce(wrapped, [rank_four(me.rank, 0)])[0], mean))
        assert min(errors[2:]) > 1e-3 and max(errors[2:]) < 0.03, errors

    def test_a_skipped_batch_releases_no_hoard_from_low_ranks_residuals(me):
        wrapped = wrap(Policy("low-rank", rank=4), [(70, 90)])
        for _ in range(30):
            reduce(wrapped, [rank_four(me.rank, 0)])
        wrapped.zero_grad()
        wrapped([rank_four(me.rank, 0)]).backward() if me.rank else wrapped.skip_batch()
        assert relative_error(wrapped.module.weights[0].grad, (rank_four(1, 0) + rank_four(2, 0)) / 2) < 1e-3

    def test_top_k_selects_in_each_block_of_a_long_parameter(me):
        shapes = [(1,), (70_000,)]
        wrapped, residuals = wrap(Policy("top-k", fraction=0.01), shapes), 0
        for step in range(3):
            single, long = of_all_ranks(me, step, shapes)
            sent = largest(long + residuals, math.ceil(0.01 * 65_536), 65_536)
            residuals = long + residuals - sent
            results = reduce(wrapped, gradients(me.rank, step, shapes))
            torch.testing.assert_close(results, [single.mean(0), sent.mean(0)])

    def test_adasum(me):
        wrapped = wrap(TEST_GUESTS / "adasum.wasm")
        shared = gradients(me.size, 0, SHAPES)
        own = [common + part for common, part in zip(shared, gradients(me.rank, 0, SHAPES), strict=True)]
        expected = [adasum(common + parts) for common, parts in zip(shared, of_all_ranks(me, 0, SHAPES), strict=True)]
        torch.testing.assert_close(reduce(wrapped, own), expected, rtol=1e-4, atol=1e-4)
        assert not any(result.any() for result in reduce(wrapped, [torch.zeros(shape) for shape in SHAPES]))

    def test_majority_sign(me):
        results = reduce(wrap(TEST_GUESTS / "majority-sign.wasm"), gradients(me.rank, 0, SHAPES))
        expected = [parts.sign().sum(0).sign() for parts in of_all_ranks(me, 0, SHAPES)]
        torch.testing.assert_close(results, expected, rtol=0, atol=0)

    def test_no_bucket_layout_changes_a_bit(me):
        for reduction in [
            "quantize",
            Policy("quantize", bits=2),
            Policy("low-rank", rank=4),
            Policy("low-rank", rank=4, bits=4),
            "top-k",
        ]:
            whole, changing = (wrap(reduction, bucketing=ALL_IN_ONE) for _ in range(2))
            for step, bucketing in enumerate([ONE_EACH, ONE_EACH, ALL_IN_ONE, ONE_EACH]):
                changing.set_policy(bucketing=bucketing)
                own = gradients(me.rank, step, SHAPES)
                torch.testing.assert_close(reduce(changing, own), reduce(whole, own), rtol=0, atol=0)
            assert (len(whole.plan().buckets), len(changing.plan().buckets)) == (1, len(SHAPES))
            assert changing.plan().reduction != "mean"

    def test_every_float_type_is_compressed(me):
        for dtype in (torch.float16, torch.bfloat16, torch.float64, torch.complex64):
            model = Given([(70, 90)], dtype)
            model.forward = lambda given, weight=model.weights[0]: (weight * given.conj()).sum().real
            wrapped = DistributedDataParallel(model, reduction=Policy("quantize", bits=6))
            parts = [batch(rank, 0, 70, 90).to(dtype) * (1 + 2j if dtype.is_complex else 1) for rank in range(me.size)]
            assert 0.01 < relative_error(reduce(wrapped, parts[me.rank])[0], sum(parts) / me.size) < 0.06, dtype

    def test_a_sparse_gradient_travels_exactly(me):
        for reduction in ("quantize", "low-rank", "top-k"):
            table = nn.Embedding(200, 100, sparse=True)
            wrapped = DistributedDataParallel(table, reduction=reduction)
            (wrapped(torch.arange(200)) * batch(me.rank, 0, 200, 100)).sum().backward()
            assert_same_on_all_ranks([table.weight.grad])
            torch.testing.assert_close(table.weight.grad.to_dense(), of_all_ranks(me, 0, [(200, 100)])[0].mean(0))

    def test_a_sparse_gradients_values_travel_cast_or_quantised_if_asked(me):
        parts = of_all_ranks(me, 0, [(200, 96)])[0]
        for reduction, sent in [
            (Policy("half", sparse=True), parts.bfloat16().float()),
            (Policy("quantize", bits=4, sparse=True), quantized(parts.flatten(1), 4, 64).view_as(parts)),
        ]:
            table = nn.Embedding(300, 96, sparse=True)
            wrapped = DistributedDataParallel(table, reduction=reduction)
            for poison in (math.inf, 0):
                wrapped.zero_grad()
                (wrapped(torch.arange(200)) * (parts[me.rank] + (poison if me.rank == 1 else 0))).sum().backward()
                assert table.weight.grad.to_dense().isfinite().all() == (poison == 0)
            assert_same_on_all_ranks([table.weight.grad])
            assert relative_error(table.weight.grad.to_dense()[:200], sent.mean(0)) < 1e-3
            bytes_sent = wrapped.timings(1)[0]["ranks"][me.rank]["buckets"][0]["bytes_sent"]
            assert bytes_sent < 0.55 * (me.size - 1) * parts[0].nbytes

    def test_a_policy_reads_what_its_program_reported(me):
        operations = [
            {"name": "gradient", "numbers": [1]},
            {"name": "sum", "inputs": [0]},
            {"name": "report", "inputs": [1], "label": "total"},
            {"name": "all-mean", "inputs": [0]},
            {"name": "result", "inputs": [3]},
        ]
        wrapped = wrap(Policy(TEST_GUESTS / "program.wasm", operations=operations, call_again_after=2), [(4,)])
        logger, logged = logging.getLogger("bucketline"), logging.handlers.BufferingHandler(1000)
        logger.setLevel(logging.INFO)
        logger.addHandler(logged)
        lines = [[]]
        while not lines[0]:
            reduce(wrapped, [torch.full((4,), me.rank + 1.5)])
            lines = [[record.getMessage() for record in logged.buffer if "reported" in record.getMessage()]]
            dist.broadcast_object_list(lines, 0)
        assert lines[0][0].endswith("weights.0 reported total = 6")

    def test_a_bucket_reports_its_error_and_the_bytes_that_it_saves(me):
        shapes = [(300, 400)]
        wrapped = wrap(Policy("quantize", bits=4), shapes)
        for step in range(17):
            (result,) = reduce(wrapped, gradients(me.rank, step, shapes))
        true_error = relative_error(result, of_all_ranks(me, step, shapes)[0].mean(0))
        errors = [each["ranks"][me.rank]["buckets"][0]["error"] for each in wrapped.timings(3)]
        assert errors == [None, None, pytest.approx(true_error, rel=0.2)]
        if me.rank == 0:
            (bucket,) = wrapped.summary()["buckets"]
            assert bucket["error"] == pytest.approx(true_error, rel=0.2)
            assert 0.8 < bucket["bytes_saved"] / (4 / 3 * 4 * 300 * 400) < 7 / 8

    def test_adaptive_is_exact_on_one_host(me):
        adaptive, mean = wrap("adaptive"), wrap("mean")
        for step in range(12):
            results = (reduce(each, gradients(me.rank, step, SHAPES)) for each in (adaptive, mean))
            torch.testing.assert_close(*results, rtol=0, atol=0)

    def test_a_recipe_whose_exact_parameters_would_depend_on_their_bucket_is_refused(me):
        with pytest.raises(RuntimeError, match="must both be the sum"):
            wrap(Policy(TEST_GUESTS / "program.wasm", operations=[], fallback="sum"))

    def test_a_config_out_of_range_is_refused(me):
        wrapped = wrap("mean")
        for name, key, values in [
            ("adaptive", "error_budget", (-1,)),
            ("quantize", "bits", (1, 9)),
            ("low-rank", "rank", (0, 257)),
            ("low-rank", "bits", (1, 9)),
            ("top-k", "fraction", (0, 1.01)),
        ]:
            for value in values:
                with pytest.raises(RuntimeError, match=f"`{key}`: give"):
                    wrapped.set_policy(reduction=Policy(name, **{key: value}))
