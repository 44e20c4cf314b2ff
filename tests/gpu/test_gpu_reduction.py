"""Given gradients through every recipe, against f64 and against the CPU's kernels."""

import itertools

import pytest
import torch

from card import assert_same_on_all_cards, cases_on_cards
from given import (
    FLOATS,
    SHAPES,
    STRATEGIES,
    assert_near,
    assert_same_bits,
    dense,
    exact_mean,
    recipe,
    reduced,
    rows,
    wrap,
)


def tolerance_of(*dtypes):
    return 4 * max(torch.finfo(dtype).eps for dtype in dtypes)


@cases_on_cards()
class TestDense:
    def test_every_type_gives_the_mean(me):
        for dtype in [*FLOATS, torch.complex64]:
            wrapped = wrap(SHAPES, dtype)
            for step in range(2):
                results = reduced(wrapped, dense(me.rank, step, SHAPES, dtype))
                expected = exact_mean([dense(rank, step, SHAPES, dtype) for rank in range(me.size)])
                assert_near(results, expected, tolerance_of(dtype))
                assert_same_on_all_cards(results)

    def test_16_bit_types_that_are_summed_in_f32_have_the_bits_of_the_cpu(me):
        for dtype, keys in [(torch.float16, {}), (torch.bfloat16, {}), (torch.float32, {"wire": "bfloat16"})]:
            in_f32 = recipe(accumulate_f32=True, **keys)
            on_device, on_cpu = (wrap(dtype=dtype, on_cpu=flag, reduction=in_f32) for flag in (False, True))
            gradients = dense(me.rank, 0, dtype=dtype)
            # Subnormal in f16, and a sum that overflows it where the mean does not.
            gradients[1][:2] = torch.tensor([3e-7, 60000.0])
            assert_same_bits(reduced(on_device, gradients), reduced(on_cpu, gradients))

    def test_sum_predivide_and_rounding_each(me):
        wrapped = wrap()
        for total, wire, in_f32, predivide in itertools.product(
            ["mean", "sum"], [None, "float16"], [True, False], [1, 3]
        ):
            wrapped.set_policy(reduction=recipe(total=total, wire=wire, accumulate_f32=in_f32, predivide=predivide))
            factor = me.size if total == "sum" else 1
            expected = [mean * factor for mean in exact_mean([dense(rank, 0) for rank in range(me.size)])]
            assert_near(reduced(wrapped, dense(me.rank, 0)), expected, 2e-2 if wire else 2e-6)

    def test_a_parameter_that_some_or_all_ranks_leave_out(me):
        def gradients(rank, step):
            left_out = {1} if step == 2 else set()
            return [
                None if at in left_out | {2 + (rank + step) % 4} else each for at, each in enumerate(dense(rank, step))
            ]

        wrapped = wrap(bucket_cap_mb=1e-6)
        for step in range(4):
            results, of_ranks = (
                reduced(wrapped, gradients(me.rank, step)),
                [gradients(rank, step) for rank in range(me.size)],
            )
            for result, parts, mean in zip(results, zip(*of_ranks, strict=True), exact_mean(of_ranks), strict=True):
                if all(part is None for part in parts):
                    assert result is None
                else:
                    assert_near([result], [mean], 1e-6)

    def test_gradients_that_are_views_at_odd_addresses_are_written_in_place(me):
        wrapped = wrap()
        weights = list(wrapped.parameters())
        flat = weights[0].new_zeros(1 + sum(weight.numel() for weight in weights))
        for weight, part in zip(weights, flat[1:].split([weight.numel() for weight in weights]), strict=True):
            weight.grad = part.view(weight.shape)
        for step in range(2):
            flat.zero_()
            wrapped(dense(me.rank, step)).backward()
            expected = exact_mean([dense(rank, step) for rank in range(me.size)])
            assert_near([flat[1:].cpu()], [torch.cat([each.flatten() for each in expected])], 1e-6)


@cases_on_cards()
class TestSparse:
    def test_every_strategy_has_the_bits_of_the_cpu(me):
        shapes, counts = [(1000, 9), (40, 3), (500,)], [700, 3 * me.rank, 17]
        for dtype in FLOATS:
            on_device, on_cpu = (wrap(shapes, dtype, on_cpu=flag, bucket_cap_mb=100) for flag in (False, True))
            for step, strategy in enumerate(STRATEGIES):
                on_device.set_policy(reduction=recipe(sparse=strategy))
                gradients = [
                    rows(me.rank, step, shape, count, dtype) for shape, count in zip(shapes, counts, strict=True)
                ]
                results = reduced(on_device, gradients)
                assert all(result.is_coalesced() for result in results)
                assert_same_bits(results, reduced(on_cpu, gradients))

    def test_rows_are_those_that_some_rank_touched(me):
        def gradient(rank):
            return None if rank == 1 else rows(rank, 0, shape, 5000, sparse_dims=2)

        shape = (300, 70, 2)
        wrapped = wrap([shape, (3,)])
        for strategy in [None, *STRATEGIES]:
            wrapped.set_policy(reduction=recipe(sparse=strategy))
            result, _ = reduced(wrapped, [gradient(me.rank), torch.ones(3)])
            (expected,) = exact_mean([[gradient(rank)] for rank in range(me.size)])
            assert result.indices().equal(expected.to_sparse(2).indices())
            assert_near([result], [expected], 1e-6)

    def test_owners_get_equal_shares_of_keys_that_are_all_low(me):
        count, shape = 120 * me.size, (1_000_000, 8)
        gradient = torch.sparse_coo_tensor(torch.arange(count)[None], torch.ones(count, 8), shape)
        wrapped = wrap([shape], reduction=recipe(sparse="by-owner"))
        for _ in range(4):
            (result,) = reduced(wrapped, [gradient])
            assert result.indices().equal(gradient._indices()) and result.values().equal(gradient._values())
        if me.rank == 0:
            # A rank sends each other one that rank's share, and then its own merged share. A keyed row has 40 bytes.
            sent = [rank["buckets"][0]["bytes_sent"] for rank in wrapped.timings()[-1]["ranks"]]
            assert sent == [2 * (me.size - 1) * 120 * 40] * me.size

    def test_dense_wins_over_sparse(me):
        def gradient(rank, step):
            return dense(rank, step, [(20, 4)]) if (rank, step) == (0, 1) else [rows(rank, step, (20, 4), 6)]

        wrapped = wrap([(20, 4)])
        for step in range(2):
            results = reduced(wrapped, gradient(me.rank, step))
            assert results[0].is_sparse == (step == 0)
            assert_near(results, exact_mean([gradient(rank, step) for rank in range(me.size)]), 1e-6)

    def test_a_bad_index_raises_on_all_ranks_and_the_next_step_works(me):
        wrapped, good = wrap([(20, 4)]), rows(0, 0, (20, 4), 6)
        reduced(wrapped, [good])
        for index in (20, -1):
            bad = torch.sparse_coo_tensor([[3, index]], torch.ones(2, 4), (20, 4), check_invariants=False)
            with pytest.raises(RuntimeError, match=r"on rank 0, the gradient of weights\.0: an index is out of range"):
                reduced(wrapped, [good if me.rank else bad])
        assert_near(reduced(wrapped, [good]), exact_mean([[good]]), 1e-6)
