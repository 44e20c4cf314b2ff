"""What data-parallel training must equal: one process that sees every rank's batch."""

import contextlib
import copy

import torch
from torch import nn

import bucketline
from ranks import assert_same_on_all_ranks, seeded


def batch(rank, number, *shape):
    return torch.randn(*(shape or (5, 6)), generator=seeded(rank, number))


def small_net():
    return nn.Sequential(nn.Linear(6, 12), nn.GELU(), nn.Linear(12, 3))


def net_loss(model, rank, number):
    return model(batch(rank, number)).sin().mean()


class Tagger(nn.Module):
    """A sparse table under a dense layer."""

    def __init__(self, rows=40, **embedding):
        super().__init__()
        self.table = nn.Embedding(rows, 6, sparse=True, **embedding)
        self.head = nn.Linear(6, rows)

    def forward(self, tokens):
        return self.head(self.table(tokens))


def tokens(rank, number):
    """Some repeat, some are on every rank, and some rows are on none."""
    return torch.randint(20, (9,), generator=seeded(rank, number))


def tagger_loss(model, rank, number):
    return model(tokens(rank, number)).float().sin().mean()


class Branches(nn.Module):
    """Runs only the layers that it is told to."""

    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x, chosen):
        return sum(self.layers[index](x).sin().mean() for index in chosen)


class Custom(nn.Module):
    """A model whose forward is a function of the model and its inputs."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


class Raises(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, _):
        raise ArithmeticError("in backward")


def inner(model):
    """The model itself, wrapped or not."""
    return getattr(model, "module", model)


def wide_net():
    """Its middle weight is large enough to be handed over as a view of shared memory."""
    return nn.Sequential(nn.Linear(6, 96), nn.Tanh(), nn.Linear(96, 96), nn.Tanh(), nn.Linear(96, 3))


# A cap in MiB that gives each parameter a bucket of its own.
ONE_EACH = 1e-6


def assert_gradients_match(model, reference, tolerance=1e-5):
    """In presence, layout, touched rows and values."""
    for (name, ours), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        got, expected = ours.grad, theirs.grad
        assert (got is None) == (expected is None), f"{name}: only one side has a gradient"
        if got is not None:
            assert got.layout == expected.layout, f"{name} is {got.layout}"
            if got.is_sparse:
                assert got.coalesce().indices().tolist() == expected.coalesce().indices().tolist(), name
            got, expected = got.to(expected.device, expected.dtype).to_dense(), expected.to_dense()
            torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance, msg=f"{name}: {{}}".format)


class Twins:
    """A wrapped model, and an unwrapped copy that is given all ranks' batches."""

    def __init__(self, me, model, tolerance=1e-5, **options):
        self.me, self.model, self.tolerance = me, model, tolerance
        self.reference = copy.deepcopy(model)
        if any(parameter.element_size() == 2 for parameter in model.parameters()):
            self.reference.float()
        self.wrapped = bucketline.DistributedDataParallel(model, **options)
        self.batches = 0

    def backward(self, loss):
        """`loss` takes a model, a rank and a batch's number."""
        loss(self.wrapped, self.me.rank, self.batches).backward()
        for rank in range(self.me.size):
            (loss(self.reference, rank, self.batches) / self.me.size).backward()
        self.batches += 1

    def zero_grad(self, set_to_none=True):
        self.model.zero_grad(set_to_none)
        self.reference.zero_grad(set_to_none)

    def check(self):
        assert_gradients_match(self.model, self.reference, self.tolerance)
        assert_same_on_all_ranks(parameter.grad for parameter in self.model.parameters())

    def train(self, loss, steps=4, accumulate=1, set_to_none=True):
        for _ in range(steps):
            self.zero_grad(set_to_none)
            for left in reversed(range(accumulate)):
                with self.wrapped.no_sync() if left else contextlib.nullcontext():
                    self.backward(loss)
            self.check()
        return self
