"""A model whose gradients every rank can work out, for comparing reductions with plain PyTorch."""

import torch
from torch import nn

from bucketline import Policy
from ranks import TEST_GUESTS, assert_same_on_all_ranks
from reference import batch

SHAPES = [(50, 30), (7,), (120, 90)]
ONE_EACH = Policy("size-cap", cap_mb=0)
ALL_IN_ONE = Policy("size-cap", cap_mb=100)


class Given(nn.Module):
    """Its gradients are its inputs."""

    def __init__(self, shapes=SHAPES, dtype=torch.float32):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(shape, dtype=dtype) for shape in shapes)

    def forward(self, gradients):
        return sum((weight * given).sum() for weight, given in zip(self.weights, gradients, strict=True))


def program(*operations, **config):
    """Each is a name, its inputs, its numbers and its label."""
    keys = ("name", "inputs", "numbers", "label")
    listed = [dict(zip(keys, each, strict=False)) for each in operations]
    return Policy(TEST_GUESTS / "program.wasm", operations=listed, **config)


def gradients(rank, step, shapes=SHAPES):
    return [batch(rank, 10 * step + at, *shape) for at, shape in enumerate(shapes)]


def of_all_ranks(me, step, shapes=SHAPES):
    """For each parameter, its gradients stacked by rank."""
    return [
        torch.stack(parts) for parts in zip(*(gradients(rank, step, shapes) for rank in range(me.size)), strict=True)
    ]


def reduce(wrapped, own):
    wrapped.zero_grad()
    wrapped(own).backward()
    results = [weight.grad for weight in wrapped.module.weights]
    assert_same_on_all_ranks(results)
    return results
