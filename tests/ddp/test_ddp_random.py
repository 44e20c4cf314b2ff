"""Random models, settings and patterns of use, against an f64 reference."""

import contextlib
import random

import torch
from torch import nn
from torch.nn import functional

from bucketline import DistributedDataParallel, Policy
from ranks import assert_same_on_all_ranks, on_ranks, seeded
from reference import Custom

TYPES = [torch.float32, torch.float32, torch.float64, torch.float16, torch.bfloat16]


def random_parameter(choose):
    shape = choose.choice([[100, 170], [choose.randint(1, 9) for _ in range(choose.randint(0, 4))], [17, 3], [0, 2]])
    order = choose.sample(range(len(shape)), len(shape))
    return nn.Parameter(torch.zeros(shape, dtype=choose.choice(TYPES)).permute(order))


def forward(self, uses):
    """Each use is a position, the rows looked up or None for all, and the gradient that those get."""
    total = torch.zeros((), dtype=torch.float64, requires_grad=True) * 1
    for index, rows, slope in uses:
        weight = self.weights[index]
        total = total + ((weight if rows is None else functional.embedding(rows, weight, sparse=True)) * slope).sum()
    return total


def random_uses(weights, is_table, *keys):
    choose, generator = random.Random(hash(keys)), seeded(*keys)
    for index in choose.sample(range(len(weights)), choose.randint(0, len(weights))):
        weight, rows = weights[index], None
        if is_table[index]:
            rows = torch.randint(len(weight), (choose.randint(0, 12),), generator=generator)
        shape = weight.shape if rows is None else (len(rows), weight.shape[1])
        # Small integers add up exactly in every type, so the only rounding is the mean's.
        yield index, rows, torch.randint(-3, 4, shape, generator=generator).to(weight.dtype)


def check_step(weights, uses, ranks):
    for index, weight in enumerate(weights):
        own = [(rows, slope.double()) for position, rows, slope in uses if position == index]
        assert (weight.grad is None) == (not own)
        if not own:
            continue
        total = torch.zeros(weight.shape, dtype=torch.float64)
        for rows, slope in own:
            total = total + slope if rows is None else total.index_add(0, rows, slope)
        got = weight.grad.double().to_dense()
        torch.testing.assert_close(got, total / ranks, rtol=torch.finfo(weight.dtype).eps, atol=0)
        assert weight.grad.is_sparse == (own[0][0] is not None)
        if weight.grad.is_sparse:
            assert weight.grad._indices()[0].tolist() == torch.cat([rows for rows, _ in own]).unique().tolist()
    assert_same_on_all_ranks(weight.grad for weight in weights)


@on_ranks(1, 2, 3, 4)
def test_gradients_are_the_mean(me):
    for seed in range(me.size * 100, me.size * 100 + 8):
        choose = random.Random(seed)
        weights = [random_parameter(choose) for _ in range(choose.randint(1, 12))]
        is_table = [weight.dim() == 2 and weight.numel() > 0 and choose.random() < 0.5 for weight in weights]
        wrapped = DistributedDataParallel(
            Custom(forward, weights=nn.ParameterList(weights)),
            bucketing=Policy(choose.choice(["size-cap", "fine-grained"]), cap_mb=10 ** choose.uniform(-5, 0)),
            gradient_as_bucket_view=choose.random() < 0.5,
        )
        for step in range(6):
            wrapped.zero_grad()
            # PyTorch cannot add sparse f16 gradients, so those get no second batch.
            can_add = not any(
                table and weight.element_size() == 2 for table, weight in zip(is_table, weights, strict=True)
            )
            everyones = []
            for left in reversed(range(choose.randint(1, 2 if can_add else 1))):
                uses = [list(random_uses(weights, is_table, seed, step, left, rank)) for rank in range(me.size)]
                everyones += [use for of_rank in uses for use in of_rank]
                with wrapped.no_sync() if left else contextlib.nullcontext():
                    wrapped(uses[me.rank]).backward()
            check_step(weights, everyones, me.size)
