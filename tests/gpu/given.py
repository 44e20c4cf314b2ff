"""A model whose gradients are exactly what a test gives it."""

import torch
from torch import nn

import bucketline
from card import DEVICE, bytes_of, keep_on_cpu
from ranks import TEST_GUESTS, seeded

# Around the edges of a 16-byte group and of a block's tile, and more pieces than one launch takes.
SHAPES = [(), (7,), (0,), (33, 3), (4096,), (2, 8200), *[(5,)] * 130]
FEW_SHAPES = SHAPES[:6]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
STRATEGIES = ["all-gather", "by-owner", "dense"]


class _Impose(torch.autograd.Function):
    @staticmethod
    def forward(context, weight, gradient):
        context.gradient = gradient
        return weight.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(context, _):
        return context.gradient, None


class Given(nn.Module):
    def __init__(self, shapes, dtype):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(shape, dtype=dtype) for shape in shapes)

    def forward(self, gradients):
        pairs = zip(self.weights, gradients, strict=True)
        return sum(
            _Impose.apply(weight, given.to(weight.device, copy=True)) for weight, given in pairs if given is not None
        )


def wrap(shapes=FEW_SHAPES, dtype=torch.float32, on_cpu=False, **options):
    model = Given(shapes, dtype)
    return bucketline.DistributedDataParallel(keep_on_cpu(model) if on_cpu else model.to(DEVICE), **options)


def reduced(wrapped, gradients):
    """The result of one step, on the CPU."""
    wrapped.zero_grad()
    wrapped(gradients).backward()
    return [None if each.grad is None else each.grad.cpu() for each in wrapped.parameters()]


def recipe(**keys):
    return bucketline.Policy(str(TEST_GUESTS / "recipe.wasm"), **keys)


def dense(rank, step, shapes=FEW_SHAPES, dtype=torch.float32):
    wide = torch.complex128 if dtype.is_complex else torch.float64
    return [
        torch.randn(shape, dtype=wide, generator=seeded(rank, step, at)).to(dtype) for at, shape in enumerate(shapes)
    ]


def rows(rank, step, shape, count, dtype=torch.float32, sparse_dims=1):
    """In any order, with repeats."""
    generator = seeded(rank, step, count)
    indices = torch.stack([torch.randint(length, (count,), generator=generator) for length in shape[:sparse_dims]])
    values = torch.randn(count, *shape[sparse_dims:], dtype=torch.float64, generator=generator).to(dtype)
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)


def exact_mean(of_ranks):
    """For each parameter, in f64."""

    def widen(gradient):
        return gradient.to(torch.complex128 if gradient.is_complex() else torch.float64).to_dense()

    return [
        sum(widen(each) for each in parts if each is not None) / len(parts) for parts in zip(*of_ranks, strict=True)
    ]


def assert_near(results, expected, tolerance):
    for result, exact in zip(results, expected, strict=True):
        torch.testing.assert_close(result.to_dense().to(exact.dtype), exact, rtol=tolerance, atol=tolerance)


def assert_same_bits(results, others):
    assert all(bytes_of(result).equal(bytes_of(other)) for result, other in zip(results, others, strict=True))
