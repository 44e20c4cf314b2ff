"""`gradient_as_bucket_view` on a device, where a bucket's sum overwrites the gradients."""

import pytest
import torch

from card import SEVERAL, assert_same_on_all_cards, cases_on_cards, claim, needs_the_stand_in
from given import FEW_SHAPES, FLOATS, assert_near, dense, exact_mean, recipe, reduced, rows, wrap


def in_place(shapes=FEW_SHAPES, dtype=torch.float32, **options):
    """After the step that shows it its buckets."""
    wrapped = wrap(shapes, dtype, gradient_as_bucket_view=True, bucket_cap_mb=25, **options)
    reduced(wrapped, dense(0, 0, shapes, dtype))
    return wrapped


def mean(me, step, shapes=FEW_SHAPES, dtype=torch.float32):
    return exact_mean([dense(rank, step, shapes, dtype) for rank in range(me.size)])


def gradients_of(wrapped):
    return [weight.grad.cpu().clone() for weight in wrapped.parameters()]


def storages_of(wrapped):
    return {weight.grad.untyped_storage().data_ptr() for weight in wrapped.parameters() if weight.numel()}


@cases_on_cards()
class TestViews:
    def test_gradients_lie_in_one_bucket_that_is_used_again(me):
        for dtype in [*FLOATS, torch.complex64]:
            wrapped, storages = in_place(dtype=dtype), set()
            for step in range(3):
                wrapped.zero_grad(set_to_none=step != 1)
                wrapped(dense(me.rank, step, dtype=dtype)).backward()
                assert_near(gradients_of(wrapped), mean(me, step, dtype=dtype), 4 * torch.finfo(dtype).eps)
                assert_same_on_all_cards(gradients_of(wrapped))
                storages |= storages_of(wrapped)
            assert len(storages) == 1

    def test_recipes_and_swaps(me):
        wrapped = in_place()
        for step, keys in enumerate([{"total": "sum"}, {"predivide": 3}, {"wire": "float16"}, {}]):
            wrapped.set_policy(reduction=recipe(**keys))
            wrapped.zero_grad(set_to_none=False)
            wrapped(dense(me.rank, step)).backward()
            factor = me.size if "total" in keys else 1
            assert_near(gradients_of(wrapped), [each * factor for each in mean(me, step)], 1e-2 if step == 2 else 2e-6)

    def test_a_gradient_that_no_rank_adds_to_keeps_its_bits(me):
        for finds_unused in (False, True):
            wrapped = in_place(find_unused_parameters=finds_unused)
            reduced(wrapped, dense(me.rank, 1))
            kept = list(wrapped.parameters())[3]
            own = kept.grad.add_(me.rank).clone()
            wrapped([None if at == 3 else each for at, each in enumerate(dense(me.rank, 2))]).backward()
            assert kept.grad.equal(own)
            assert_near(
                gradients_of(wrapped)[4:], [a + b for a, b in zip(mean(me, 1), mean(me, 2), strict=True)][4:], 1e-6
            )

    def test_a_gradient_that_the_user_has_pointed_at_other_memory(me):
        wrapped = in_place()
        for step in range(3):
            wrapped(dense(me.rank, step)).backward()
            assert step == 0 or len(storages_of(wrapped)) == 1
            if step:
                assert_near(gradients_of(wrapped), mean(me, step), 1e-6)
            for weight in wrapped.parameters():
                weight.grad.data = torch.zeros_like(weight)


@cases_on_cards(SEVERAL)
class TestRanksThatDiffer:
    def test_one_rank_alone_asks_for_views(me):
        wrapped = wrap(gradient_as_bucket_view=me.rank == 0, bucket_cap_mb=25)
        for step in range(3):
            assert_near(reduced(wrapped, dense(me.rank, step)), mean(me, step), 1e-6)

    def test_a_layout_that_changes_is_reduced_again_or_raises_if_it_was_overwritten(me):
        shapes = [(20, 4)]
        wrapped = in_place(shapes)
        with pytest.raises(RuntimeError, match=r"weights\.0 .* on rank 1, or in another layout"):
            reduced(wrapped, [rows(1, 0, shapes[0], 6)] if me.rank == 1 else dense(me.rank, 0, shapes))
        tables = [[rows(rank, 1, shapes[0], 6)] for rank in range(me.size)]
        assert_near(reduced(wrapped, tables[me.rank]), exact_mean(tables), 1e-6)


@needs_the_stand_in
@cases_on_cards(3)
class TestMemory:
    def test_a_bucket_takes_no_memory_of_its_own(me):
        def held(as_views):
            wrapped, seen = wrap(shapes, gradient_as_bucket_view=as_views, bucket_cap_mb=1e-6), []
            wrapped.module.weights[0].register_hook(lambda _: seen.append(claim(me).count("live bytes")))
            for step in range(2):
                reduced(wrapped, dense(me.rank, step, shapes))
            return seen[-1]

        shapes = [(2**18,)] * 4
        assert held(as_views=True) < 2**20 < 3 * 2**20 <= held(as_views=False)
