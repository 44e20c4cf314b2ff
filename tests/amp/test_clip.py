"""Clipping any mix of gradients equals PyTorch's clipping of their dense forms in f64."""

import math

import pytest
import torch
from torch import nn

import bucketline
from ranks import assert_same_on_all_ranks, on_ranks, seeded
from reference import Tagger, Twins, assert_gradients_match, tagger_loss


def holding(gradient):
    parameter = nn.Parameter(torch.zeros(gradient.shape, dtype=gradient.dtype))
    parameter.grad = gradient
    return parameter


def rows(indices, values, length=6):
    indices = torch.tensor([indices], dtype=torch.int64)
    return torch.sparse_coo_tensor(indices, values, (length, *values.shape[1:]), check_invariants=True)


def mixed(dtypes, touched):
    def noise(dtype, *shape):
        return torch.randn(*shape, dtype=dtype, generator=seeded(*shape))

    gradients = [
        each for dtype in dtypes for each in (noise(dtype, 3, 4), rows(touched, noise(dtype, len(touched), 2)))
    ]
    wide = [each.to(torch.promote_types(each.dtype, torch.float64)).to_dense().clone() for each in gradients]
    return [holding(each) for each in gradients], [holding(each) for each in wide]


def assert_equal_when_dense(ours, theirs):
    for got, expected in zip(ours, theirs, strict=True):
        assert got.grad.dtype == got.dtype
        torch.testing.assert_close(got.grad.to_dense(), expected.grad.to(got.dtype))


TYPES = [[torch.float32], [torch.float16], [torch.bfloat16, torch.float64, torch.float16], [torch.complex64]]
TOUCHED = [[4, 1, 4, 4], [], [0, 1, 2, 3, 4, 5, 0]]


@pytest.mark.parametrize("norm_type", [2, 1, 0, 0.5, 3, -1, math.inf, "inf", -math.inf])
@pytest.mark.parametrize("foreach", [None, False, True])
def test_the_norm_is_that_of_the_dense_gradients(norm_type, foreach):
    for dtypes in TYPES:
        for touched in TOUCHED:
            ours, theirs = mixed(dtypes, touched)
            held = [each.grad for each in ours]
            norm = bucketline.clip_grad_norm_(iter(ours), 0.5, norm_type, foreach=foreach)
            assert float(norm) == pytest.approx(float(nn.utils.clip_grad_norm_(theirs, 0.5, norm_type)), rel=1e-5)
            assert_equal_when_dense(ours, theirs)
            assert all(each.grad is before for each, before in zip(ours, held, strict=True))
            assert ours[1].grad.indices().tolist() == [sorted(set(touched))]


@pytest.mark.parametrize("dtypes", TYPES[:3])
@pytest.mark.parametrize("touched", TOUCHED)
def test_values_are_clipped_after_duplicates_are_summed(dtypes, touched):
    ours, theirs = mixed(dtypes, touched)
    bucketline.clip_grad_value_((each for each in ours), 0.5)
    nn.utils.clip_grad_value_(theirs, 0.5)
    assert_equal_when_dense(ours, theirs)


def test_dense_f32_gradients_get_pytorchs_bits():
    ours, theirs = ([holding(torch.randn(n, generator=seeded(n))) for n in (5, 300)] for _ in range(2))
    assert torch.equal(bucketline.clip_grad_norm_(ours, 1), nn.utils.clip_grad_norm_(theirs, 1))
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(ours, theirs, strict=True))


@pytest.mark.parametrize("sparse", [False, True])
def test_an_f16_norm_does_not_overflow(sparse):
    large = torch.full((4, 1), 60000.0, dtype=torch.float16)
    parameter = holding(rows([2] * 4, large) if sparse else large)
    assert float(bucketline.clip_grad_norm_(parameter, 1e-3)) == (240000 if sparse else 120000)
    assert float(parameter.grad.to_dense().float().norm()) == pytest.approx(1e-3, rel=1e-3)


def test_a_norm_that_is_not_finite_can_raise():
    parameter = holding(rows([1, 1], torch.tensor([3e38, 3e38])))
    with pytest.raises(RuntimeError, match="non-finite"):
        bucketline.clip_grad_norm_(parameter, 1, error_if_nonfinite=True)
    assert parameter.grad._values().isfinite().all()
    assert bucketline.clip_grad_norm_(parameter, 1).isinf()


def test_there_may_be_nothing_to_clip():
    idle = nn.Parameter(torch.ones(2))
    assert bucketline.clip_grad_norm_([idle], 1) == 0
    bucketline.clip_grad_value_(idle, 1)
    with pytest.warns(UserWarning, match="generator") as caught:
        bucketline.clip_grad_norm_((each for each in ()), 1)
    assert caught[0].filename == __file__


def test_a_table_is_never_made_dense():
    table = nn.Parameter(torch.zeros(1, 2).expand(2**50, 2))
    table.grad = rows([7, 2**40], torch.tensor([[3.0, 0.0], [0.0, 4.0]]), length=2**50)
    assert bucketline.clip_grad_norm_(table, 10) == 5
    bucketline.clip_grad_value_(table, 1)
    assert table.grad.values().tolist() == [[1, 0], [0, 1]]


@on_ranks(3)
def test_reduced_gradients_are_clipped_alike_on_all_ranks(me):
    twins = Twins(me, Tagger())
    twins.backward(tagger_loss)
    norm = bucketline.clip_grad_norm_(twins.wrapped.parameters(), 0.01)
    expected = torch.cat([each.grad.to_dense().flatten() for each in twins.reference.parameters()]).norm()
    torch.testing.assert_close(norm, expected)
    for each in twins.reference.parameters():
        each.grad *= 0.01 / expected
    assert_gradients_match(twins.model, twins.reference, 1e-6)
    assert_same_on_all_ranks(each.grad for each in twins.model.parameters())
