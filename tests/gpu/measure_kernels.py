"""The device's own time for packing, for programs and for coalescing, as PyTorch's profiler gives it."""

import functools

import torch
import torch.distributed as dist

from bucketline import Policy
from card import DEVICE, claim
from given import recipe, wrap
from measure import device_work, in_turns
from ranks import seeded

TENSORS, ELEMENTS = 64, 1 << 20
TABLE, LOOKUPS = (1_000_000, 64), (10_000, 1_000_000)
PROGRAM_KERNELS = ("store_", "quantize_", "fold_", "join_", "select_", "multiply_", "orthogonalize")


def microseconds(contender):
    work, prefix = contender
    return sum(time for name, time in device_work(work) if name.startswith(prefix))


def packing(dtype, wire):
    """Packing and unpacking, against a copy that reads and writes as many bytes."""

    def step():
        wrapped.zero_grad()
        wrapped(gradients).backward()

    names = [str(each).removeprefix("torch.") for each in (dtype, wire)]
    wrapped = wrap([(ELEMENTS,)] * TENSORS, dtype, bucket_cap_mb=1e6, reduction=recipe(wire=names[1]))
    gradients = list(torch.randn(TENSORS, ELEMENTS, device=DEVICE, dtype=dtype))
    source, target = torch.randint(
        256, (2, TENSORS * ELEMENTS * (dtype.itemsize + wire.itemsize)), device=DEVICE
    ).byte()
    rounds = in_turns(microseconds, (step, "move_"), (functools.partial(target.copy_, source), ""))
    return f"us to pack and unpack {names[0]} as {names[1]}, against a copy", rounds


def program(name, moved, **config):
    """A policy's own kernels, against a copy that moves the `moved` bytes a value that they cannot do without."""

    def step():
        wrapped.zero_grad()
        wrapped(gradients).backward()

    shapes = [(2048, 2048)] * 16
    wrapped = wrap(shapes, bucket_cap_mb=1e6, reduction=Policy(name, **config))
    gradients = list(torch.randn(len(shapes), *shapes[0], device=DEVICE))
    source, target = torch.zeros(2, int(TENSORS * ELEMENTS * moved / 2), dtype=torch.uint8, device=DEVICE)
    rounds = in_turns(microseconds, (step, PROGRAM_KERNELS), (functools.partial(target.copy_, source), ""))
    return f"us in the kernels of {name} {config}, against a copy", rounds


def coalescing(lookups):
    def table():
        return torch.sparse_coo_tensor(rows, values, TABLE, check_invariants=False)

    rows = torch.randint(TABLE[0], (1, lookups), generator=seeded(lookups)).to(DEVICE)
    values = torch.randn(lookups, TABLE[1], device=DEVICE)
    rounds = in_turns(microseconds, (lambda: dist.all_reduce(table()), ""), (lambda: table().coalesce(), ""))
    return f"us of kernels in a sparse all-reduce of {lookups} rows, against PyTorch's coalesce alone", rounds


def kernels(me):
    claim(me)
    types = [(torch.float32, torch.float32), (torch.bfloat16, torch.bfloat16), (torch.float32, torch.bfloat16)]
    # Each reads the gradient to check it, reads it again, and writes the result. Packed values are moved four times,
    # and a residual is read and written.
    programs = [
        program("quantize", 12 + 4, bits=8),
        program("quantize", 12 + 2, bits=4),
        program("low-rank", 12 + 8, rank=16),
        program("top-k", 12 + 8, fraction=0.01),
    ]
    return dict([*(packing(*each) for each in types), *programs, *map(coalescing, LOOKUPS)])
